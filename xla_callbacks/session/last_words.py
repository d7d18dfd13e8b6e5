"""Explains an out-of-memory error, and says so again below the user's traceback, where they will look."""

import atexit
import os
from collections import Counter

from xla_callbacks.base.faults import ignoring_our_errors
from xla_callbacks.base.secrets import masked_finding
from xla_callbacks.diagnosis.advice.catalogue import worded
from xla_callbacks.diagnosis.out_of_memory import Circumstances, explained
from xla_callbacks.measure.ledger import Ledger
from xla_callbacks.measure.shortage import read_shortage
from xla_callbacks.probes import notebook
from xla_callbacks.runtime import xla
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.memory import Shortage, TensorRole
from xla_callbacks.schema.names import Pause, Phase, RuntimeName, Trainer
from xla_callbacks.session.session import Session

_MOST_CAUSES = 5
_unsaid: dict[int, Finding] = {}  # by process


def out_of_memory(error: BaseException, step: int, session: Session) -> Finding | None:
    """None if that is not what `error` is."""
    if (shortage := _shortage_in(error)) is None:
        return None
    finding = explained(shortage, _circumstances(step, session))
    finding.rank = session.placement.rank
    return worded(finding, session.setup.trainer, session.setup.runtime)


def explain_without_a_run(error: BaseException) -> None:
    if (shortage := _shortage_in(error)) is not None:
        runtime = RuntimeName.XLA if xla.is_imported() else RuntimeName.TORCH
        _unsaid[os.getpid()] = worded(explained(shortage, Circumstances()), Trainer.LOOP, runtime)
        say_now()


def _shortage_in(error: BaseException) -> Shortage | None:
    """Or in the error that it was raised from."""
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is None:
            break
        with ignoring_our_errors():  # its __str__ is somebody else's code
            if (shortage := read_shortage(str(cause).splitlines())) is not None:
                return shortage
        cause = cause.__cause__
    return None


def _circumstances(step: int, session: Session) -> Circumstances:
    accounts, settings, batch = session.setup.accounts, session.setup.settings, session.batches.latest
    ledger, is_in_open_step = session.state.ledger, batch in session.state.cutter.training.batches
    phase = Phase.EVAL if _was_evaluating(ledger, has_open_step=is_in_open_step) else Phase.TRAIN
    training, evidence = (session.diagnosis.evidence[each] for each in (Phase.TRAIN, phase))
    # Behind a device loader, the step that failed in the next fetch has been counted.
    earlier_shapes = evidence.shapes - Counter([] if is_in_open_step and phase is Phase.TRAIN else [batch.arrays])
    growth = training.device_memory.growth(training.thresholds.memory_growth_bytes)
    largest = next((each for each in accounts.tensors if each.role is TensorRole.PARAMETER), None)
    # The Trainer's setting is not the batch's first dimension when that is global, or when a sample has several rows.
    size = settings.get("per_device_train_batch_size") if phase is Phase.TRAIN else None
    accumulation = settings.get("accumulation")
    return Circumstances(
        step=step,
        phase=phase,
        batch=batch.arrays,
        batch_size=size if isinstance(size, int) else evidence.loader.batch_size or batch.samples,
        accumulation=accumulation if isinstance(accumulation, int) else 1,
        earlier_shapes=earlier_shapes,
        resident=accounts.resident,
        has_f32_weights=largest is not None and largest.dtype == "float32",
        checkpoints=bool(settings.get("gradient_checkpointing")),
        capacity=training.memory.limit_bytes,
        growth=growth and (growth[0].value, growth[1].value),
    )


def _was_evaluating(ledger: Ledger, *, has_open_step: bool) -> bool:
    """On its way here the error has ended any evaluation, so that shows only in no training batch having come since."""
    if (evaluations := ledger.pause_sums.get(Pause.EVALUATION)) is None:
        return False
    is_inside_the_step = evaluations.count > 0 and evaluations.last_step > (ledger.last_step or 0)
    is_after_the_step = ledger.training.follows is Pause.EVALUATION or not ledger.training.last
    return is_inside_the_step or (is_after_the_step and not has_open_step)


def say_after_the_traceback(finding: Finding) -> None:
    """Python prints that just before it exits, and a notebook at the end of the cell."""
    _unsaid[os.getpid()] = finding
    if shell := notebook.shell():

        def after_cell(*result: object) -> None:
            shell.events.unregister("post_run_cell", after_cell)
            say_now()

        shell.events.register("post_run_cell", after_cell)


def take_back() -> None:
    """Another run begins, so the script has dealt with the error."""
    _unsaid.pop(os.getpid(), None)


@atexit.register
def say_now() -> None:
    if (finding := _unsaid.pop(os.getpid(), None)) is not None:
        with ignoring_our_errors():
            from xla_callbacks.report.terminal import print_finding

            print_finding(masked_finding(finding))
