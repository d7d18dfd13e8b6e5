"""Every check of a machine, in the order that `doctor` shows them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from xla_callbacks.base import urls
from xla_callbacks.base.errors import OptionError
from xla_callbacks.base.options import ENV_PREFIX, VARIABLES, resolve
from xla_callbacks.diagnosis import environment
from xla_callbacks.diagnosis.advice.catalogue import worded
from xla_callbacks.machine import device, folders, native, packages, viewer
from xla_callbacks.machine.check import Check
from xla_callbacks.runtime import chip
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import RuntimeName, Trainer


def examine(environ: Mapping[str, str], folder: str | None = None) -> Iterator[Check]:
    """The slow check comes last, so that the others can be read meanwhile."""
    if runtime_here(environ) is RuntimeName.TORCH:
        yield from native.check_native(chips=len(chip.tpu_chips()))
    else:
        yield from _check_torch_xla(environ)
    yield check_options(environ)
    if folder := folder or environ.get(f"{ENV_PREFIX}PROFILING_DIR", "").strip():
        yield folders.check_folder(folder)
    yield viewer.check_xprof(environ)


def runtime_here(environ: Mapping[str, str]) -> RuntimeName:
    return native.runtime_of_machine(on_tpu=_is_on_a_tpu(environ))


def _is_on_a_tpu(environ: Mapping[str, str]) -> bool:
    return bool(chip.tpu_chips()) or device.device_type(environ) == "TPU"


def _check_torch_xla(environ: Mapping[str, str]) -> Iterator[Check]:
    on_tpu = _is_on_a_tpu(environ)
    yield packages.check_torch()
    yield packages.check_libtpu(environ, on_tpu=on_tpu)
    yield device.check_device(environ, chips=len(chip.tpu_chips()))
    yield device.check_old_runtime(environ)
    yield from check_debugging(environ)
    yield check_cache(environ, on_tpu=on_tpu)
    yield check_tcmalloc(environ, loaded=_is_loaded("libtcmalloc"), on_tpu=on_tpu)


def check_debugging(environ: Mapping[str, str]) -> list[Check]:
    slowing = [_advice("debugging", finding) for finding in environment.debugging(environ)]
    return slowing or [Check("ok", "debugging", "no variable that slows a run is set")]


def check_cache(environ: Mapping[str, str], *, on_tpu: bool) -> Check:
    topic = "compilation cache"
    path = environ.get(environment.CACHE_VARIABLE)
    if not path:
        finding = environment.no_cache()
        message = f"{finding.message}, unless your script sets it up"
        return (
            Check("advice", topic, message, _fix(finding)) if on_tpu else Check("ok", topic, "off; it matters on a TPU")
        )
    if environ.get("XLA_PERSISTENT_CACHE_READ_ONLY") in ("1", "true"):
        return Check("ok", topic, "on, and read-only")
    if urls.is_url(path):
        return Check("broken", topic, f"{environment.CACHE_VARIABLE} is a URL", "give it a local or mounted folder")
    return folders.check_folder(path, topic=topic)


def check_tcmalloc(environ: Mapping[str, str], *, loaded: bool, on_tpu: bool) -> Check:
    if loaded:
        return Check("ok", "tcmalloc", "preloaded; with very large embedding tables, compare a run without it")
    if environment.preloads_tcmalloc(environ):
        message = "LD_PRELOAD names it, but the library could not be loaded"
        return Check("advice", "tcmalloc", message, _fix(environment.no_tcmalloc()))
    if on_tpu:
        return _advice("tcmalloc", environment.no_tcmalloc())
    return Check("ok", "tcmalloc", "not preloaded; it matters on a TPU")


def check_options(environ: Mapping[str, str]) -> Check:
    try:
        resolve({}, environ)
    except OptionError as error:
        return Check("broken", "options", str(error), "correct or unset it, or every profiled run will stop on it")
    names = sorted(name for name in environ if name in VARIABLES)
    return Check("ok", "options", f"set by {', '.join(names)}" if names else f"no {ENV_PREFIX} variable sets one")


def _advice(topic: str, finding: Finding) -> Check:
    return Check("advice", topic, finding.message, _fix(finding))


def _fix(finding: Finding) -> str | None:
    return worded(finding, Trainer.LOOP).fix


def _is_loaded(library: str) -> bool:
    """In this process, which got the same preloads as a run would."""
    try:
        return library in Path("/proc/self/maps").read_text(errors="replace")
    except OSError:
        return False
