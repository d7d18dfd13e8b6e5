"""Plans the lengths from an earlier run in the same folder."""

import contextlib
import threading

from xla_callbacks.base.errors import InputError
from xla_callbacks.repair.lengths import cheapest_lengths, positions
from xla_callbacks.schema.names import Part, Phase
from xla_callbacks.schema.repair import LengthPlan
from xla_callbacks.schema.run import Summary
from xla_callbacks.storage.reader import RunFolder, rank_folders, read_summary
from xla_callbacks.storage.stores import open_store

_PATIENCE_SECONDS = 10.0
_MOST_ATTEMPTS = 5
_LEAST_STEPS = 8


def earlier_run(folder: str) -> Summary | None:
    """The lowest rank's summary of the latest attempt that trained on text. Storage that hangs counts as empty."""
    found: list[Summary] = []

    def look() -> None:
        with contextlib.suppress(Exception):  # the run's writer reports a folder that cannot be used
            ranks = sorted(rank_folders(RunFolder(open_store(folder))), key=lambda each: (each.attempt, -each.rank))
            for rank in [*{each.attempt: each for each in ranks}.values()][::-1][:_MOST_ATTEMPTS]:
                with contextlib.suppress(InputError):
                    summary = read_summary(rank.store, rank.summary)
                    if summary.batch_lengths and summary.steps >= _LEAST_STEPS:
                        found.append(summary)
                        return

    thread = threading.Thread(target=look, name="xla-callbacks-history", daemon=True)
    thread.start()
    thread.join(_PATIENCE_SECONDS)
    return found[0] if found else None


def plan_from(run: Summary | None) -> LengthPlan:
    """For a run as long as that one. A step's time is taken to grow in proportion to its length."""
    if run is None or not (seen := run.batch_lengths) or not run.time.parts:
        return LengthPlan()
    repairs, compiling = run.repairs, run.time.parts.get(Part.COMPILE, 0.0)
    per_shape = compiling / max(1, min(seen.shapes, run.steps))
    if repairs and repairs.cache_loads:  # loading says nothing of what a new length would cost
        per_shape = max(per_shape, repairs.plan.seconds_per_shape or 0.0)
    work = run.time.device_busy_seconds or run.time.seconds - compiling
    if per_shape <= 0 or work <= 0:
        return LengthPlan()
    worked_on = float(positions(seen.inputs) + positions(seen.decoder))
    for phase in repairs.phases if repairs else ():
        if phase.phase is Phase.TRAIN and phase.tokens:
            worked_on *= 1 + phase.added_tokens / phase.tokens
    per_position = work / worked_on
    # Each length of one side needs a graph for each length of the other.
    decoder = cheapest_lengths(seen.decoder, per_shape, per_position)
    inputs = cheapest_lengths(seen.inputs, per_shape * max(1, len(decoder)), per_position)
    decoder = cheapest_lengths(seen.decoder, per_shape * len(inputs), per_position)
    saved = (worked_on - positions(seen.inputs, inputs) - positions(seen.decoder, decoder)) * per_position
    can_load = (run.topology.device_kind or "").lower() != "cpu"  # that backend writes graphs, but cannot read them
    if repairs and repairs.cache and can_load and saved <= per_shape * len(inputs) * max(1, len(decoder)):
        return LengthPlan(repairs.plan.inputs, repairs.plan.decoder, per_shape)  # their graphs are in the cache
    return LengthPlan(inputs, decoder, per_shape)
