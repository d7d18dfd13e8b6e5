"""For loops written with Accelerate."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from xla_callbacks.base.errors import OptionError
from xla_callbacks.base.faults import Faults
from xla_callbacks.base.options import takes_options
from xla_callbacks.base.patches import Patches
from xla_callbacks.integrations import _backends
from xla_callbacks.runtime.connect import Place
from xla_callbacks.schema.names import Pause, Phase, Trainer
from xla_callbacks.session.context import Context, Logger, device_of
from xla_callbacks.session.lifecycle import LiveRun
from xla_callbacks.session.profiler import Profiler
from xla_callbacks.session.speed_settings import model_settings

__all__ = ["XLAProfiler"]

Method = Callable[..., Any]


class XLAProfiler(Profiler):
    """A `Profiler` that counts steps as `accelerator.accumulate` makes them, and logs through its trackers."""

    _first_section = "forward"

    @takes_options
    def __init__(self, accelerator: Any, *, log_fn: Any = None, start_step: int = 0, **options: Any) -> None:
        if not hasattr(accelerator, "sync_gradients"):
            raise OptionError(f"accelerator must be an accelerate.Accelerator, not {type(accelerator).__name__}")
        super().__init__(log_fn=log_fn, start_step=start_step, **options)
        self._accelerator = accelerator
        self._patches: Patches | None = None

    def _context(self) -> Context:
        accelerator, own = self._accelerator, super()._context()
        trackers = accelerator.trackers if accelerator.is_main_process else []  # the others' were never started
        return Context(
            trainer=Trainer.ACCELERATE,
            folder=accelerator.project_dir or accelerator.logging_dir or own.folder,
            steps_before=own.steps_before,
            place=Place(accelerator.process_index, accelerator.num_processes, accelerator.local_process_index),
            model_device=device_of(accelerator._models[0]) if accelerator._models else None,
            loggers=[*own.loggers, *map(_logger, trackers)],
            models=accelerator._models,
            optimizers=[each.optimizer for each in accelerator._optimizers],
            settings={
                "accumulation": accelerator.gradient_accumulation_steps,
                "precision": accelerator.mixed_precision,
                **model_settings(accelerator._models, accelerator._optimizers),
                **own.settings,
            },
        )

    def _optimizer_stepped(self) -> bool:
        return self._accelerator.sync_gradients

    def _repaired(self, loader: Any, phase: Phase, accumulation: int, models: Iterable[object] = ()) -> Any:
        if phase is Phase.TRAIN:
            accumulation = max(accumulation, self._accelerator.gradient_accumulation_steps)
        return super()._repaired(loader, phase, accumulation, self._accelerator._models)

    def _per_run(self) -> tuple[str, ...]:
        return *super()._per_run(), "_patches"

    def _begin(self, context: Callable[[], Context], evaluation_only: bool = False) -> LiveRun | None:
        if run := super()._begin(context, evaluation_only):
            self._patches = Patches()
            self._patches.wrap(self._accelerator, "backward", self._backward)
            self._patches.wrap(self._accelerator, "save_state", self._save)
            self._patches.wrap(self._accelerator, "end_training", self._end_training)
        return run

    def _finish(self, error: BaseException | None = None) -> None:
        if self._patches is not None:
            self._patches.undo()
        self._patches = None
        super()._finish(error)

    def _backward(self, backward: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._section("backward")
        try:
            return backward(*args, **kwargs)
        finally:
            self._section("optimizer" if self._accelerator.sync_gradients else None)

    def _save(self, save_state: Method, /, *args: Any, **kwargs: Any) -> Any:
        with self._pause(Pause.SAVING):
            return save_state(*args, **kwargs)

    def _end_training(self, end_training: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._close()  # while the trackers are open
        return end_training(*args, **kwargs)


def _logger(tracker: Any) -> Logger:
    name = type(tracker).__name__

    def metrics(figures: dict[str, float], step: int) -> None:
        tracker.log(figures, step=step)

    if _backends.is_a(tracker, "TensorBoardTracker"):
        return _backends.tensorboard(name, metrics, lambda: tracker.writer)
    if _backends.is_a(tracker, "WandBTracker"):
        return _backends.weights_and_biases(name, _WandbRows(tracker).add, lambda: tracker.run)
    if _backends.is_a(tracker, "MLflowTracker"):
        return _backends.mlflow(name, metrics, lambda: tracker.active_run.info.run_id)
    return Logger(name, metrics)


class _WandbRows:
    """The user names W&B's own step, which may be an epoch, and W&B drops whatever goes back. So we never move it.

    Our keys have an axis of their own. One step's join each row of the user's, and the rest follow when the run ends.
    """

    def __init__(self, tracker: Any) -> None:
        self._run = tracker.run
        self._waiting: deque[dict[str, float]] = deque()
        self._row: tuple[int, float] | None = None  # W&B's step and ours, when we last wrote
        self._run.define_metric("xla/*", step_metric="xla/step")
        Patches().wrap(tracker, "finish", self._finish)

    def add(self, figures: dict[str, float], step: int) -> None:
        self._waiting.append(figures | {"xla/step": step})
        self._write(may_commit=False)

    def _write(self, *, may_commit: bool) -> None:
        run = self._run
        while self._waiting:
            step = self._waiting[0]["xla/step"]
            if self._row is not None and self._row[0] == run.step and self._row[1] != step:
                if not may_commit:
                    return
                run.log({}, commit=True)
            run.log(self._waiting.popleft(), commit=False)
            self._row = run.step, step

    def _finish(self, finish: Method) -> Any:
        with Faults().guard("logging to WandBTracker"):
            self._write(may_commit=True)
        return finish()
