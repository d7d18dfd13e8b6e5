"""Adds our callback to the trainers of a launched process, through each framework's own list of defaults.

The adapters are imported only when a trainer is built, so loader workers and idle imports never pay for them.
"""

import contextlib
import importlib
import importlib.metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from xla_callbacks.base.errors import OptionError
from xla_callbacks.base.faults import Faults
from xla_callbacks.base.options import resolve

_faults = Faults()


class LightningPlugin(importlib.metadata.Distribution):
    """Entry points that exist only in launched processes. In our own metadata they would reach every Trainer."""

    def read_text(self, filename: str) -> str | None:
        groups = ("lightning.pytorch.callbacks_factory", "pytorch_lightning.callbacks_factory")
        return {
            "METADATA": "Metadata-Version: 2.1\nName: xla-callbacks-launcher\nVersion: 0\n",
            "entry_points.txt": "".join(f"[{group}]\nxla-callbacks = {__name__}:for_lightning\n" for group in groups),
        }.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path


def for_lightning() -> list[Any]:
    callback = _injected("xla_callbacks.integrations.lightning", "XLAProfiler")
    return [] if callback is None else [callback]


def extend_huggingface(trainer_module: ModuleType) -> None:
    with _faults.guard("adding the callback to the Hugging Face Trainer"):
        trainer_module.DEFAULT_CALLBACKS.append(_ForHuggingFace)
    with contextlib.suppress(OptionError):  # the Trainer will raise it
        if (options := resolve({})).xla_repair:  # ranks may meet at a barrier, and so compile, before a Trainer exists
            importlib.import_module("xla_callbacks.session.front_end").reserve_cache(options)


def explain_early_error(error: BaseException) -> None:
    with _faults.guard("explaining the error"):
        from xla_callbacks.session.last_words import explain_without_a_run

        explain_without_a_run(error)


class _ForHuggingFace:
    """A factory in the shape of a class, because classes are what each new Trainer calls among its defaults."""

    def __new__(cls) -> Any:
        from transformers import TrainerCallback

        return _injected("xla_callbacks.integrations._launch.huggingface", "LaunchedXLAProfiler") or TrainerCallback()


def _injected(module: str, name: str) -> Any:
    """A new callback that gives way to the script's own, or None after a warning."""
    try:
        callback = getattr(importlib.import_module(module), name)()
    except OptionError:
        raise
    except Exception as error:
        _faults.failed("the launcher's callback", error)
        return None
    callback._injected = True
    return callback
