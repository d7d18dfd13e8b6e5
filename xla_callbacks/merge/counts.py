"""The job's samples, tokens and rates, from what each rank counted.

A rank writes its own count times the data-parallel size, so the job's figure is the mean of the ranks' figures. That
holds when ranks share batches, as under SPMD, and it scales from those present when some are missing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import copy

from msgspec.structs import replace

from xla_callbacks.diagnosis.ranks.rank import CountsSoFar, Rank
from xla_callbacks.measure.latency import of_all_ranks
from xla_callbacks.measure.tokens import with_real_tokens
from xla_callbacks.measure.windows import ratio, total
from xla_callbacks.schema.names import Basis, FigureName, Status, Unit
from xla_callbacks.schema.run import BatchGroup, Epoch, Evaluations, Summary, Window


def count_all_ranks(run: Summary, ranks: Sequence[Rank], *, complete: bool) -> None:
    """Replace the counts and rates in `run`, a copy of the whole summary of `ranks[0]`, with the job's."""
    own = run.throughput
    run.throughput = rates = copy(own)
    run.samples, rates.global_samples_per_second = _count_and_rate(Unit.SAMPLES, ranks)
    run.tokens, rates.global_tokens_per_second = _count_and_rate(Unit.TOKENS, ranks)
    rates.steady_samples_per_second = _steady_rate(Unit.SAMPLES, ranks)
    rates.steady_tokens_per_second = _steady_rate(Unit.TOKENS, ranks)
    if change := ratio(rates.steady_samples_per_second, own.steady_samples_per_second):
        rates.steady_samples_per_second_per_device = _times(own.steady_samples_per_second_per_device, change)
        rates.mfu = _times(own.mfu, change)
    rates.windows, rates.epochs = _windows(own.windows, ranks), _epochs(ranks)
    run.evaluation = _evaluation(ranks)
    _count_real_tokens(run, ranks)
    run.estimated = _estimated(run, ranks, complete=complete)


def _count_real_tokens(run: Summary, ranks: Sequence[Rank]) -> None:
    summaries = [rank.summary for rank in ranks if rank.steps]
    run.decoder_tokens = _whole(_mean(each.decoder_tokens for each in summaries))
    run.padding_fraction = _weighted((each.padding_fraction, each.tokens) for each in summaries)
    run.decoder_padding_fraction = _weighted((each.decoder_padding_fraction, each.decoder_tokens) for each in summaries)
    if run.real_tokens is not None:
        counted = with_real_tokens(run)
        run.real_tokens, run.throughput = counted.real_tokens, counted.throughput


def _weighted(pairs: Iterable[tuple[float | None, int | None]]) -> float | None:
    """The mean of the shares that are known, each by its count."""
    known = [(share, count or 1) for share, count in pairs if share is not None]
    return ratio(sum(share * count for share, count in known), sum(count for _, count in known))


def _estimated(run: Summary, ranks: Sequence[Rank], *, complete: bool) -> list[FigureName]:
    rates = run.throughput
    scaled = {  # what is only an estimate until every rank is counted
        FigureName.SAMPLES: run.samples,
        FigureName.TOKENS: run.tokens,
        FigureName.GLOBAL_SAMPLES_PER_SECOND: rates.global_samples_per_second,
        FigureName.GLOBAL_TOKENS_PER_SECOND: rates.global_tokens_per_second,
        FigureName.STEADY_SAMPLES_PER_SECOND: rates.steady_samples_per_second,
        FigureName.STEADY_TOKENS_PER_SECOND: rates.steady_tokens_per_second,
        FigureName.STEADY_SAMPLES_PER_SECOND_PER_DEVICE: rates.steady_samples_per_second_per_device,
    }
    names = [name for name in run.estimated if name not in scaled]
    if FigureName.STEPS not in names and any(FigureName.STEPS in rank.summary.estimated for rank in ranks):
        names.append(FigureName.STEPS)
    if run.evaluation and not (complete and all(map(_evaluation_is_known, ranks))):
        names.append(FigureName.EVALUATION)
    return names if complete else names + [name for name, figure in scaled.items() if figure is not None]


def _mean(values: Iterable[float | None]) -> float | None:
    terms = list(values)
    return ratio(total(terms), len(terms))


def _times(value: float | None, factor: float | None) -> float | None:
    return None if value is None or factor is None else value * factor


def _whole(count: float | None) -> int | None:
    return None if count is None else round(count)


def _scaled(rank: Rank, unit: Unit) -> int | None:
    """The job's count, if every rank counted as much as this one."""
    if not rank.steps:  # it has counted nothing, whether it says 0 or None
        return 0
    summary, copies = rank.summary, rank.summary.topology.data_parallel_size
    own, job = (summary.rank_tokens, summary.tokens) if unit is Unit.TOKENS else (summary.rank_samples, summary.samples)
    return own * copies if own is not None and copies else job


def _count_and_rate(unit: Unit, ranks: Sequence[Rank]) -> tuple[int | None, float | None]:
    count = _whole(_mean(_scaled(rank, unit) for rank in ranks))
    if len({rank.steps for rank in ranks}) == 1 or all(rank.status is not Status.RUNNING for rank in ranks):
        return count, ratio(count, ranks[0].summary.seconds)
    # The ranks were seen at different moments, so each count goes with its own clock.
    return count, _mean(ratio(_scaled(rank, unit), rank.summary.seconds) for rank in ranks if rank.steps)


def _steady_rate(unit: Unit, ranks: Sequence[Rank]) -> float | None:
    """At the first rank's pace: while that rank saves or traces, the others wait inside what they count as steps."""
    rates = [rank.summary.throughput for rank in ranks]
    settled = [each for each in rates if each.steady_steps_per_second]
    per_step = _mean(ratio(each.rate(Basis.STEADY, unit), each.steady_steps_per_second) for each in settled)
    pace = rates[0].steady_steps_per_second
    return per_step * pace if per_step is not None and pace else rates[0].rate(Basis.STEADY, unit)


def _windows(windows: list[Window], ranks: Sequence[Rank]) -> list[Window]:
    ends = [window.last_step for window in windows]
    job_ended = ranks[0].status is not Status.RUNNING
    reached = [[CountsSoFar(), *_counts_at(ends, rank, job_ended=job_ended)] for rank in ranks]
    merged = []
    for index, window in enumerate(windows):
        # A rank whose windows end at other steps is left out, which scales this window from the others.
        pairs = [(start, end) for counts in reached if (start := counts[index]) and (end := counts[index + 1])]
        samples = _gain(pairs, lambda counts: counts.samples, window.samples)
        merged.append(
            replace(
                window,
                samples=samples,
                tokens=_gain(pairs, lambda counts: counts.tokens, window.tokens),
                steady_samples=_gain(pairs, lambda counts: counts.steady_samples, window.steady_samples),
                samples_per_second=ratio(samples, window.seconds),
            )
        )
    return merged


def _counts_at(ends: list[int], rank: Rank, *, job_ended: bool) -> list[CountsSoFar | None]:
    counts = [rank.counts_at.get(end) for end in ends]
    if rank.status is not Status.RUNNING and rank.counts_at and ends:
        last_step, final = next(reversed(rank.counts_at.items()))
        counts = [final if end >= last_step else found for end, found in zip(ends, counts, strict=True)]
        if job_ended:  # steps that only this rank took count in the last window, so that windows add up
            counts[-1] = final
    return counts


def _gain(
    pairs: list[tuple[CountsSoFar, CountsSoFar]], pick: Callable[[CountsSoFar], int | None], own: int | None
) -> int | None:
    """The job's count between the start and the end of a window, or else `own`, the first rank's figure for it."""
    before, after = _mean(pick(start) for start, _ in pairs), _mean(pick(end) for _, end in pairs)
    return own if own is None or before is None or after is None else round(after) - round(before)


def _epochs(ranks: Sequence[Rank]) -> list[Epoch]:
    on_others = defaultdict(list)
    for epoch in (epoch for rank in ranks[1:] for epoch in rank.summary.throughput.epochs):
        on_others[epoch.epoch, epoch.steps].append(epoch.samples)
    merged = []
    for epoch in ranks[0].summary.throughput.epochs:
        samples = _whole(_mean([epoch.samples, *on_others[epoch.epoch, epoch.steps]]))
        merged.append(replace(epoch, samples=samples, samples_per_second=ratio(samples, epoch.seconds)))
    return merged


def _evaluation_is_known(rank: Rank) -> bool:
    """A rank that finished without one has evaluated nothing. Any other may not have written it down."""
    return rank.summary.evaluation is not None or rank.status is Status.FINISHED


def _evaluation(ranks: Sequence[Rank]) -> Evaluations | None:
    first = next((rank.summary for rank in ranks if rank.summary.evaluation), None)
    if first is None or first.evaluation is None:
        return None
    counts = [
        (rank.summary.evaluation or Evaluations(samples=0)).samples for rank in ranks if _evaluation_is_known(rank)
    ]
    samples = _mean(counts)
    if samples is not None:
        # Ranks that share their training batches share nothing when one of them evaluates alone.
        samples = max(samples, *((count or 0) / (first.topology.data_parallel_size or 1) for count in counts))
    own, job = first.evaluation, copy(first.evaluation)
    job.samples = _whole(samples)
    job.samples_per_second = ratio(job.samples, own.seconds)
    scale = ratio(job.samples, own.samples)
    job.steady_samples_per_second = _times(own.steady_samples_per_second, scale)
    job.steady_tokens_per_second = _times(own.steady_tokens_per_second, scale)
    job.warm = own.warm and _scaled_group(own.warm, scale)
    job.first = own.first and _scaled_group(own.first, scale)
    job.windows = [_scaled_group(window, scale) for window in own.windows]
    job.latency = of_all_ranks(rank.summary.evaluation.latency for rank in ranks if rank.summary.evaluation)
    return job


def _scaled_group(group: BatchGroup, scale: float | None) -> BatchGroup:
    samples, tokens = _times(group.samples_per_second, scale), _times(group.tokens_per_second, scale)
    return replace(group, samples_per_second=samples, tokens_per_second=tokens)
