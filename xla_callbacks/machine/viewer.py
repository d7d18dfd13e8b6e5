"""Whether xprof, the viewer for traces, can be started."""

import subprocess
import sys
from collections.abc import Mapping

from xla_callbacks.machine.check import Check
from xla_callbacks.machine.packages import installed


def check_xprof(environ: Mapping[str, str], *, timeout_seconds: float = 20) -> Check:
    """Loads its server and native library in a process of their own, which may crash. No port is opened."""
    version = installed("xprof")
    if version is None:
        message = "not installed; runs and reports work without it, but the timeline of an .xplane.pb trace needs it"
        return Check("advice", "xprof", message, "pip install xprof")
    try:
        attempt = subprocess.run(
            [sys.executable, "-c", "import xprof.server"],
            env={**environ, "JAX_PLATFORMS": "cpu"},  # should it import JAX, that must leave the TPU alone
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_seconds,
        )
    except subprocess.TimeoutExpired:
        message = f"xprof {version} did not load within {timeout_seconds:g} s"
        return Check("advice", "xprof", message, "try it by hand: xprof --logdir FOLDER")
    if attempt.returncode:
        reason = (attempt.stderr.strip().splitlines() or [f"exit status {attempt.returncode}"])[-1]
        message = f"xprof {version} does not start: {reason[:300]}"
        return Check("broken", "xprof", message, "pip install --upgrade xprof, or give it an environment of its own")
    return Check("ok", "xprof", f"xprof {version} loads")
