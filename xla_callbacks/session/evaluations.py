"""What a summary says of a run's evaluations."""

from xla_callbacks.measure.ledger import Ledger
from xla_callbacks.measure.rates import Rates
from xla_callbacks.schema.names import Unit
from xla_callbacks.schema.records import Totals
from xla_callbacks.schema.run import Counts, Evaluations


def evaluations(ledger: Ledger, rates: Rates, counts_after_warmup: Counts | None) -> Evaluations | None:
    totals = ledger.evaluated
    if not totals.steps:
        return None
    return Evaluations(
        runs=ledger.evaluations,
        batches=totals.steps,
        samples=rates.count(totals, Unit.SAMPLES),
        seconds=totals.seconds,
        samples_per_second=rates.rate(totals, Unit.SAMPLES),
        compiles=totals.compiles if totals.on_device else None,
        device_reads=totals.reads if totals.on_device else None,
        # Batches without a barrier only build the graph that a later read runs, so their own time says nothing.
        steady_samples_per_second=rates.rate(steady, Unit.SAMPLES)
        if _runs_by_itself(steady := ledger.evaluation.steady)
        else None,
        counts_after_warmup=counts_after_warmup,
    )


def _runs_by_itself(batches: Totals | None) -> bool:
    return batches is not None and (
        not batches.tensors or bool(batches.without_device) or 2 * batches.executions >= batches.steps
    )
