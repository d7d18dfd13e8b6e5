"""The front end for any loop."""

import contextlib
import importlib
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from time import perf_counter
from types import TracebackType
from typing import Any, Generic, TypeVar

from xla_callbacks.base import values
from xla_callbacks.base.errors import OptionError
from xla_callbacks.base.faults import Faults
from xla_callbacks.base.options import takes_options
from xla_callbacks.runtime import dynamo
from xla_callbacks.schema.names import Pause, Phase
from xla_callbacks.schema.records import Ending
from xla_callbacks.session.context import Context, Logger
from xla_callbacks.session.front_end import FrontEnd
from xla_callbacks.session.loops import Loop, LoopFollower
from xla_callbacks.session.speed_settings import environment_settings
from xla_callbacks.session.summary import UNFOLLOWED

Batch = TypeVar("Batch")
Self = TypeVar("Self", bound="Profiler")

_READ_AHEAD = (
    "a background thread reads the batches ahead of training, so its steps cannot be measured. "
    "Put the profiler outside, as in profiler.steps(MpDeviceLoader(loader, device))."
)


class Profiler(FrontEnd):
    """Profiles a hand-written loop.

        with Profiler(profiling_dir="runs/a") as profiler:
            for batch in profiler.steps(loader):
                ...

    Args:
        log_fn: called as `log_fn(metrics, step)` on the main rank, with each window's figures.
        start_step: the steps that a resumed job has behind it, so that labels go on from there.
    """

    _first_section: str | None = None  # in the trace, for a front end that sees where it ends
    _optimizer_stepped: Callable[[], bool] | None = None  # for one that knows whether the last batch ended a step

    @takes_options
    def __init__(
        self, *, log_fn: Callable[[dict[str, float], int], object] | None = None, start_step: int = 0, **options: Any
    ) -> None:
        super().__init__(options)
        if log_fn is not None and not callable(log_fn):
            raise OptionError(f"log_fn must be a function of (metrics, step), not {log_fn!r}")
        self._log_fn = log_fn
        self._start_step = _whole("start_step", start_step, least=0)
        self._follower: LoopFollower | None = None
        self._entered = False
        self._unfollowed: Faults | None = None
        dynamo.keep_uncompiled(Profiler, _Batches, LoopFollower)

    def __enter__(self: Self) -> Self:
        # The run begins with the first loop, since the runtime or the process group may only start in between.
        self._close()
        self._entered, self._last_run = True, None
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._entered = False
        if self._last_run is None:
            self._begin(self._context)
        self._close(error)

    def steps(self, loader: Iterable[Batch], accumulation: int = 1) -> Iterator[Batch]:
        """The batches of one epoch. `accumulation` of them make an optimizer step."""
        accumulation = _whole("accumulation", accumulation, least=1)
        loader = self._repaired(loader, Phase.TRAIN, accumulation)
        return _Batches(self._follow, loader, Phase.TRAIN, accumulation, lambda it: self._host_batches().iterate(it))

    def evaluation(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """The batches of one evaluation, which has its own rate and is a pause in training."""
        return _Batches(self._follow, self._repaired(loader, Phase.EVAL, 1), Phase.EVAL, 1)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves saving, or anything else that is not training, out of the windows and the steady rate."""
        with self._pause(Pause.OTHER):
            yield

    def summary(self) -> dict[str, Any]:
        """The latest run's `summary.json` as a dict, up to the last step that the device has finished."""
        if self._follower is not None:
            self._follower.settle()
        return super().summary()

    def _context(self) -> Context:
        loggers = [Logger("log_fn", self._log_fn)] if self._log_fn else []
        return Context(steps_before=self._start_step, loggers=loggers, settings=environment_settings())

    def _repaired(self, loader: Any, phase: Phase, accumulation: int, models: Iterable[object] = ()) -> Any:
        """`loader` itself, unless `xla_repair` is on. Only then are the repairs loaded."""
        if self._options.xla_repair:
            with Faults().guard("xla_repair"):
                if not self._keeps_repairs(phase is Phase.EVAL and not self._entered):
                    loops = importlib.import_module("xla_callbacks.repair.loops")
                    self._repair = loops.LoopRepairs(self._options, self._context(), models)
                return self._repair.loader(loader, phase, accumulation)
        return loader

    def _per_run(self) -> tuple[str, ...]:
        return *super()._per_run(), "_follower", "_entered", "_unfollowed"

    @contextlib.contextmanager
    def _pause(self, kind: Phase | Pause) -> Iterator[None]:
        follower = self._follower
        if follower is not None:
            follower.settle()
        with super()._pause(kind):
            yield
        if follower is not None:
            follower.forget_optimizer_steps()

    def _follow(
        self, loop: Loop, batches: Iterator[Batch], start_seconds: float, owner: threading.Thread
    ) -> Generator[Batch, None, None]:
        """`owner` asked for the loop, and `batches` took `start_seconds` to make."""
        is_alone = loop.phase is Phase.EVAL and self._run is None and not self._entered
        if (thread := threading.current_thread()) is not owner and thread.daemon:
            self._unfollowed = self._unfollowed or Faults()
            self._unfollowed.warn(UNFOLLOWED, _READ_AHEAD)
            run = None
        else:
            run = self._run or self._begin(self._context, evaluation_only=loop.phase is Phase.EVAL)
        if run is None:
            yield from batches
            return
        follower = self._follower = self._follower or LoopFollower(run, self._optimizer_stepped)
        take_batch, ask_again, ending = run.recorder.batch, run.recorder.fetch_begin, Ending.LAST_BATCH_OF_STEP
        section, box, has_batch = self._first_section if loop.phase is Phase.TRAIN else None, [], False
        follower.begin(loop, start_seconds)
        try:
            while True:
                try:
                    box.append(next(batches))
                except StopIteration:
                    break
                take_batch(box[0])
                if section:
                    self._section(section)
                has_batch = True
                yield box.pop()  # a reference of ours would keep its tensors alive, which changes graphs
                has_batch = False
                if follower.plain is loop:
                    ask_again(ending)
                elif follower is self._follower:
                    follower.ask(loop)
                else:  # it has outlived its run
                    yield from batches
                    return
        except BaseException:
            if follower is self._follower:
                follower.leave(loop, with_a_batch=has_batch)
            raise
        else:
            follower.end(loop)
        finally:
            if is_alone and follower is self._follower:
                self._close()

    def _close(self, error: BaseException | None = None) -> None:
        follower, self._follower = self._follower, None
        unfollowed, self._unfollowed = self._unfollowed, None
        if self._run is not None and unfollowed is not None:
            self._run.faults.messages.update(unfollowed.messages)
        try:
            if follower is not None:
                follower.close(failed=error is not None)
        except BaseException as late_error:  # of a graph that the trace's end has waited for
            error = late_error
            raise
        finally:
            try:
                self._finish(error)
            finally:
                self._print_closing()


class _Batches(Generic[Batch]):
    """Has the loader's length, for progress bars. Like the loader, it can be gone through again."""

    def __init__(
        self,
        follow: Callable[..., Iterator[Batch]],
        loader: Any,
        phase: Phase,
        accumulation: int,
        iterate: Callable[[Any], Iterator[Batch]] = iter,
    ) -> None:
        self._iterate = iterate
        self._follow, self._loader, self._phase, self._accumulation = follow, loader, phase, accumulation
        self._owner = threading.current_thread()
        self._begun: Iterator[Batch] | None = None  # by `next`

    def __iter__(self) -> Iterator[Batch]:
        # Not kept, so that a `break` ends it even if a progress bar keeps us.
        begun, self._begun = self._begun, None
        if begun is not None:
            return begun
        # At once, as it would be without us: a DataLoader draws its seed here.
        began, batches = perf_counter(), self._iterate(self._loader)
        loop = Loop(self._loader, self._phase, self._accumulation)
        return self._follow(loop, batches, perf_counter() - began, self._owner)

    def __next__(self) -> Batch:
        self._begun = self._begun or iter(self)
        return next(self._begun)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True


def _whole(name: str, value: Any, *, least: int) -> int:
    try:
        return values.whole(least)(value)
    except ValueError as wanted:
        raise OptionError(f"{name} must be {wanted}, not {value!r}") from None
