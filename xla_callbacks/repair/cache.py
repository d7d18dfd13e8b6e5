"""Turns on torch_xla's persistent cache."""

import fcntl
import hashlib
import os
import sys
from typing import IO

from xla_callbacks.base import urls
from xla_callbacks.repair.rules import Obstacle

_VARIABLE = "XLA_PERSISTENT_CACHE_PATH"
_OWNER_VARIABLE = "_XLA_CALLBACKS_CACHE"  # so that a child process does not take its parent's cache for the user's
_FOLDER = "compile_cache"
_locks: dict[int, IO[str]] = {}  # by process, held until it ends


def turn_on(run_folder: str, rank: int) -> str | None:
    """Returns the cache's folder, or None if the user has set one or there is no torch_xla.

    torch_xla writes its files in place, so each rank has a folder of its own, and only one process may write to it.
    """
    current = os.environ.get(_VARIABLE)
    if "torch_xla" not in sys.modules or (current is not None and current != os.environ.get(_OWNER_VARIABLE)):
        return None
    if current and os.getpid() in _locks:
        return current
    import torch_xla.runtime as xr

    folder = os.path.join(_local(run_folder), f"rank-{rank:05d}")
    try:
        os.makedirs(folder, exist_ok=True)
        lock = open(f"{folder}.lock", "w")  # noqa: SIM115
    except OSError as error:
        raise Obstacle(None, f"{folder} cannot be written ({error.strerror})") from None
    try:
        xr.initialize_cache(folder, readonly=not _take(lock))
    except AssertionError:
        lock.close()
        reason = f"a graph was compiled before the run began; set {_VARIABLE} to have it from the start"
        raise Obstacle(None, reason) from None
    _locks[os.getpid()], os.environ[_OWNER_VARIABLE] = lock, folder
    return folder


def _local(run_folder: str) -> str:
    """torch_xla cannot write to a bucket."""
    if not urls.is_remote(run_folder):
        return os.path.abspath(os.path.join(urls.local_path(run_folder), _FOLDER))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "xla-callbacks", hashlib.sha256(run_folder.encode()).hexdigest()[:16], _FOLDER)


def _take(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # a file system with no locks; the folder is still this rank's alone
        pass
    return True
