"""Versions of the libraries, and whether they fit each other."""

import functools
import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Mapping

from xla_callbacks.machine.check import Check

_LIBRARIES = (
    "torch",
    "torch_xla",
    "torch_tpu",
    "libtpu",
    "lightning",
    "pytorch_lightning",
    "transformers",
    "accelerate",
)
# The minor versions of torch_xla that the `xla` extra admits. The oldest is the first with start_trace.
OLDEST, NEWEST = (2, 7), (2, 9)


def versions() -> dict[str, str]:
    """Of Python, xla-callbacks, and the libraries that matter to a run and that this process has imported."""
    found = {"python": platform.python_version(), "xla-callbacks": _own_version()}
    for name in _LIBRARIES:
        if (module := sys.modules.get(name)) is not None:
            found[name] = getattr(module, "__version__", None) or installed(name)
    return {name: str(version) for name, version in found.items() if version}


def installed(name: str) -> str | None:
    """From the package's metadata: importing torch_xla takes seconds, and on a TPU asks the metadata server."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def check_torch() -> Check:
    torch, torch_xla = installed("torch"), installed("torch_xla")
    fix = _install_a_pair(torch, torch_xla)
    if torch_xla is None:
        return Check("broken", "torch_xla", "torch_xla is not installed; reports work without it, a TPU does not", fix)
    if torch is None or _minor(torch) != _minor(torch_xla):
        message = f"torch_xla {torch_xla} needs torch of the same minor version, but found {torch or 'none'}"
        return Check("broken", "torch_xla", message, fix)
    if _minor(torch_xla) < OLDEST:
        return Check("broken", "torch_xla", f"torch_xla {torch_xla} cannot start a trace from code", fix)
    if _minor(torch_xla) > NEWEST:
        return Check("advice", "torch_xla", f"torch_xla {torch_xla} is newer than those that are supported", fix)
    return Check("ok", "torch_xla", f"torch_xla {torch_xla} matches torch {torch}")


def torch_xla_exists_for_torch() -> bool:
    return _minor(installed("torch") or "") <= NEWEST


def _install_a_pair(torch: str | None, torch_xla: str | None) -> str:
    """The command that leads to a supported pair, and changes as little as it can."""
    found = {name: _minor(version) for name, version in (("torch_xla", torch_xla), ("torch", torch)) if version}
    minor = next((minor for minor in found.values() if OLDEST <= minor <= NEWEST), NEWEST)
    pins = (f"'{name}=={minor[0]}.{minor[1]}.*'" for name in ("torch", "torch_xla") if found.get(name) != minor)
    return f"pip install {' '.join(pins)}"


def check_libtpu(environ: Mapping[str, str], *, on_tpu: bool) -> Check:
    if not on_tpu:
        return Check("ok", "libtpu", "not needed without a TPU")
    if path := environ.get("TPU_LIBRARY_PATH"):
        fix = "unset TPU_LIBRARY_PATH to use the libtpu package"
        if not os.path.isfile(path):
            return Check("broken", "libtpu", "TPU_LIBRARY_PATH names no file", fix)
        return Check("advice", "libtpu", "TPU_LIBRARY_PATH chooses a libtpu whose version cannot be checked", fix)
    stable, nightly, wanted = installed("libtpu"), installed("libtpu-nightly"), _libtpu_wanted()
    fix = f"pip install libtpu=={wanted}" if wanted else "pip install 'torch_xla[tpu]'"
    if stable and nightly:
        message = "libtpu and libtpu-nightly are both installed, and may overwrite each other's files"
        return Check("advice", "libtpu", message, f"pip uninstall libtpu libtpu-nightly; {fix}")
    found = stable or nightly
    if found is None:
        return Check("broken", "libtpu", "libtpu is not installed, so torch_xla cannot use the TPU", fix)
    if wanted is None:
        return Check("ok", "libtpu", f"libtpu {found}; torch_xla does not say which version it needs")
    if _release(found) != _release(wanted):
        return Check("broken", "libtpu", f"torch_xla was built for libtpu {wanted}, but found {found}", fix)
    return Check("ok", "libtpu", f"libtpu {found} fits torch_xla, which was built for {wanted}")


def _libtpu_wanted() -> str | None:
    requirements = importlib.metadata.requires("torch_xla") if installed("torch_xla") else None
    pins = (re.match(r"libtpu\s*\(?==\s*([\w.+]+)", requirement) for requirement in requirements or ())
    return next((pin[1] for pin in pins if pin), None)


@functools.cache
def _own_version() -> str | None:
    return installed("xla-callbacks")


def _release(version: str) -> list[str]:
    """A fourth number marks a patch of the same release."""
    return version.partition("+")[0].split(".")[:3]


def _minor(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])
