"""Runs at the start of every Python under `xla-callbacks run`, which puts this folder on PYTHONPATH.

Most of those never train, and some are other interpreters without xla-callbacks. So this file stands alone, suits
Python 3.7, and imports nothing of ours until the process has imported torch_xla or a trainer.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from _weakref import ref

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

NOTICE_VARIABLE = "_XLA_CALLBACKS_NOTICE"
PID_VARIABLE = "_XLA_CALLBACKS_PID"
# What is said at exit if no run began. Each tells more than those before it, and takes their place.
NO_TRAINER, AFTER_A_CRASH, NOT_INSTALLED = NOTICES = (
    b"xla-callbacks: no trainer was seen before the command ended, so nothing was profiled. The launcher finds "
    b"Lightning and Hugging Face Trainers once they start. A loop of your own needs xla_callbacks.Profiler.\n",
    b"xla-callbacks: nothing was profiled, since no trainer had started before the error above.\n",
    b"xla-callbacks: nothing was profiled, since the command's Python could not import xla-callbacks.\n",
)


class ImportTimer:
    """Sums the time of the outermost imports, and adds no frame to them: each lasts as long as its module's lock."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.lock: Any = None  # a weak reference to that of the running import
        self.began = self.last_seen = 0.0

    def note(self, name: str) -> None:
        """`name` is being looked for."""
        if not self.is_running():
            known = getattr(sys.modules["_frozen_importlib"], "_module_locks", {}).get(name)
            if known is not None and known() is not None:
                self.lock, self.began = ref(known(), self.end), time.perf_counter()
        self.last_seen = time.perf_counter()

    def is_running(self) -> bool:
        lock = self.lock and self.lock()
        if lock is not None and not getattr(lock, "count", True):  # it failed, and its traceback keeps the lock
            self.seconds, self.lock = self.seconds + self.last_seen - self.began, None
        return self.lock is not None

    def end(self, lock: Any, now: Any = time.perf_counter) -> None:
        self.seconds, self.lock = self.seconds + now() - self.began, None


class TrainerFinder:
    """An entry of `sys.meta_path` that finds no module itself, and waits for the frameworks."""

    warned = False
    imports = ImportTimer()

    def xla_callbacks_import_seconds(self) -> float:
        """A run asks for this by name."""
        self.imports.is_running()
        return self.imports.seconds

    def find_distributions(self, context: Any = None) -> list[Any]:
        """Asked by `importlib.metadata`, through which each Lightning Trainer looks for callback factories."""
        lightning = "lightning.pytorch" in sys.modules or "pytorch_lightning" in sys.modules
        inject = self.injector() if lightning and getattr(context, "name", None) is None else None
        return [inject.LightningPlugin()] if inject else []

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        self.imports.note(name)
        action = {"transformers.trainer": self.extend_huggingface, "torch_xla": self.time_the_runtime}.get(name)
        if action is None:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = ThenCall(spec.loader, action)  # type: ignore[assignment]
                return spec
        return None

    def extend_huggingface(self, trainer_module: ModuleType) -> None:
        inject = self.injector()
        if inject:
            inject.extend_huggingface(trainer_module)

    def time_the_runtime(self, torch_xla: ModuleType) -> None:
        try:
            from xla_callbacks.runtime.xla_start import time_the_start

            time_the_start(torch_xla)
        except Exception:  # its start then counts among the rest of start-up
            return

    def injector(self) -> ModuleType | None:
        try:
            from xla_callbacks.integrations._launch import inject
        except Exception as error:
            if not self.warned:
                self.warned = True
                leave_notice(os.environ.get(NOTICE_VARIABLE, ""), NOT_INSTALLED)
                print(
                    f"xla-callbacks: cannot profile in {sys.executable} ({error}); install xla-callbacks there.",
                    file=sys.stderr,
                )
            return None
        return inject


class ThenCall:
    """Stands in for a module's loader, to call `action` with the module once that has run."""

    def __init__(self, loader: Any, action: Any) -> None:
        self.loader = loader
        self.action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.action(module)


def leave_notice(path: str, notice: bytes) -> bool:
    """Returns whether the file is still there, as it is only if no run has started in any process of the command."""
    try:
        with open(path, "r+b") as file:
            if file.read() not in NOTICES[NOTICES.index(notice) :]:
                file.seek(0)
                file.truncate(file.write(notice))
    except OSError:
        return False
    return True


def print_notice(path: str, command_pid: str | None) -> None:
    try:
        has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        if has_crashed and leave_notice(path, AFTER_A_CRASH):
            explain_crash(sys.last_value)
        if str(os.getpid()) == command_pid:
            with open(path, "rb") as notice:
                text = notice.read()
            os.unlink(path)
            os.write(2, text)
    except OSError:
        pass


def explain_crash(error: BaseException | None) -> None:
    """A model that does not fit fails before any trainer starts."""
    inject = TrainerFinder().injector() if "torch_xla" in sys.modules else None
    if inject and error is not None:
        inject.explain_early_error(error)


def run_the_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, so import the one that it would have found without us."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if os.environ.get(NOTICE_VARIABLE):
        leave_notice(os.environ[NOTICE_VARIABLE], NO_TRAINER)
        sys.meta_path.insert(0, TrainerFinder())
        atexit.register(print_notice, os.environ[NOTICE_VARIABLE], os.environ.get(PID_VARIABLE))
    run_the_hidden_sitecustomize()
