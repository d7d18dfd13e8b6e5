"""Checks for a machine that trains without torch_xla: on TorchTPU, a GPU or the CPU."""

import importlib.metadata
from collections.abc import Iterator

from packaging.requirements import Requirement

from xla_callbacks.base.text import counted
from xla_callbacks.machine import packages
from xla_callbacks.machine.check import Check
from xla_callbacks.runtime.torch_tpu import PACKAGE
from xla_callbacks.schema.names import RuntimeName

_TOPIC = "TorchTPU"


def runtime_of_machine(*, on_tpu: bool) -> RuntimeName:
    """The one that a script would get, or that the installed torch could use."""
    if packages.installed(PACKAGE):
        return RuntimeName.TORCH
    if packages.installed("torch_xla") or not packages.installed("torch"):
        return RuntimeName.XLA
    return RuntimeName.XLA if on_tpu and packages.torch_xla_exists_for_torch() else RuntimeName.TORCH


def check_native(*, chips: int) -> Iterator[Check]:
    torch, version = packages.installed("torch"), packages.installed(PACKAGE)
    if version is None and chips:
        message = f"this machine has {counted(chips, 'TPU chip')}, but torch {torch} cannot use a TPU by itself"
        yield Check("broken", _TOPIC, message, "pip install torch-tpu")
    elif version is None:
        message = (
            f'torch {torch}, with no TPU package: a GPU is observed by itself, a CPU with profiling_runtime="torch"'
        )
        yield Check("ok", "torch", message)
    else:
        yield _check_requirements(version)
        if not chips:
            fix = "run on a TPU VM (a container needs --privileged)"
            yield Check("advice", "TPU", "this machine has none, and TorchTPU has no CPU mode", fix)
        if packages.installed("torch_xla"):
            message = "it is installed beside TorchTPU, and trainers will load it first"
            yield Check("broken", "torch_xla", message, "pip uninstall torch_xla")


def _check_requirements(version: str) -> Check:
    needs = [
        each
        for each in map(Requirement, importlib.metadata.requires(PACKAGE) or ())
        if each.name in ("torch", "libtpu")
    ]
    found = {need.name: packages.installed(need.name) for need in needs}
    for need in needs:
        if (own := found[need.name]) is None or not need.specifier.contains(own, prereleases=True):
            message = f"torch-tpu {version} needs {need}, but found {own or 'none'}"
            return Check("broken", _TOPIC, message, f"pip install '{need}'")
    return Check(
        "ok", _TOPIC, f"torch-tpu {version} fits {' and '.join(f'{name} {own}' for name, own in found.items())}"
    )
