"""A session's state as the document that `summary.json` holds. Any thread may ask for it."""

import math
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from msgspec.structs import replace

from xla_callbacks.base.options import FLAG_FIELDS
from xla_callbacks.base.thresholds import Thresholds
from xla_callbacks.base.urls import redacted
from xla_callbacks.measure.batch_shapes import shape_ranges
from xla_callbacks.measure.chips import peak_flops_per_device
from xla_callbacks.measure.ledger import Ledger, PhaseAccount
from xla_callbacks.measure.rates import step_time
from xla_callbacks.runtime import torch_tpu
from xla_callbacks.schema.findings import Finding, in_order
from xla_callbacks.schema.names import FigureName, Mode, Phase, Unit
from xla_callbacks.schema.records import Totals
from xla_callbacks.schema.repair import Repairs
from xla_callbacks.schema.run import Counts, Overhead, Setting, Summary
from xla_callbacks.session.evaluations import evaluations
from xla_callbacks.session.repairs import lengths_in
from xla_callbacks.session.session import Session

UNFOLLOWED = "following the loop"  # the fault of a loop whose steps do not all pass through us


def summarise(session: Session, other_findings: list[Finding]) -> Summary:
    """Without what the life cycle knows: the status, the host, the attempt and the traces."""
    ledger, publisher = session.state.ledger, session.publisher
    rates, totals, steady = publisher.rates, ledger.training.totals, ledger.training.steady
    windows = list(publisher.windows)
    if (open_window := ledger.open_window()) and (not windows or windows[-1].last_step < open_window.first_step):
        windows.append(rates.window(open_window, publisher.memory))
    others = [
        each for each in (*other_findings, session.stall) if each and each.kind not in session.options.profiling_silence
    ]
    findings = in_order([*session.diagnosis.findings, *others])
    throughput = rates.throughput(totals, ledger.seconds, steady)
    repair, shapes = session.repair, session.diagnosis.evidence[Phase.TRAIN].shapes
    summary = Summary(
        updated_at=time.time(),
        rank=session.placement.rank,
        ranks=[session.placement.rank],
        runtime=session.setup.runtime,
        topology=rates.topology,
        steps=totals.steps,
        first_step=ledger.first_step,
        last_step=ledger.last_step,
        samples=rates.count(totals, Unit.SAMPLES),
        tokens=rates.count(totals, Unit.TOKENS),
        rank_samples=totals.count(Unit.SAMPLES),
        rank_tokens=totals.count(Unit.TOKENS),
        seconds=ledger.seconds,
        pauses=ledger.pauses,
        throughput=replace(
            throughput, warmup_steps=ledger.training.warmup.steps, windows=windows, epochs=list(publisher.epochs)
        ),
        time=step_time(totals),
        steady_time=step_time(steady) if steady else None,
        counts=_counts(ledger.training, totals, ledger.training.host_ops),
        counts_after_warmup=_counts_after_warmup(ledger.training),
        compile_causes=session.diagnosis.compile_causes if (totals + ledger.evaluated).on_device else None,
        batch_lengths=(repair.batch_lengths() if repair else None) or lengths_in(shapes),
        batch_shapes=shape_ranges({phase: each.shapes for phase, each in session.diagnosis.evidence.items()}),
        repairs=_repairs(session),
        evaluation=evaluations(ledger, rates, _counts_after_warmup(ledger.evaluation)),
        events=list(ledger.events),
        memory=publisher.memory,
        findings=findings,
        overhead=Overhead(
            hooks_seconds=max(0.0, session.recorder.own_seconds - session.tracer.seconds),
            probe_seconds=session.prober.seconds,
            trace_seconds=session.tracer.seconds,
        ),
        estimated=list(_estimated(session, ledger, findings)),
        absent=dict(_absent(session, ledger)),
        faults=dict(session.faults.messages) | (repair.faults() if repair else {}),
        unmeasured_from_step=None if session.is_measuring else (ledger.last_step or 0) + 1,
        settings=_settings(session),
    )
    return session.accountant.added_to(summary, user_counts_tokens=session.options.tokens_fn is not None)


def _repairs(session: Session) -> Repairs | None:
    if session.repair is None:
        return None
    repairs, ledger = session.repair.repairs(session.setup.cache_loads), session.state.ledger
    # Of the eager devices only a TPU compiles for each shape. torch.compile makes a size dynamic, or gives up.
    is_eager = (ledger.training.totals + ledger.evaluated).eager
    is_per_shape = not is_eager or session.setup.model_device == torch_tpu.DEVICE_TYPE
    return repairs if is_per_shape else replace(repairs, estimated_compiles_avoided=0)


def _counts(account: PhaseAccount, totals: Totals, host_ops: Mapping[str, int]) -> Counts:
    if not _has_counts(account.totals):
        return Counts(steps=totals.steps)
    if not account.totals.counts_graphs:
        return Counts(steps=totals.steps, compiles=totals.compiles)
    return Counts(
        steps=totals.steps,
        compiles=totals.compiles,
        executions=totals.executions,
        barriers=totals.barriers,
        device_reads=totals.reads,
        fallbacks=dict(host_ops),
    )


def _counts_after_warmup(account: PhaseAccount) -> Counts | None:
    later = account.totals - account.start_up
    return _counts(account, later, account.host_ops - account.start_up_host_ops) if later.steps else None


def _has_counts(totals: Totals) -> bool:
    return totals.on_device and 2 * totals.without_counters <= totals.steps


def _estimated(session: Session, ledger: Ledger, findings: list[Finding]) -> Iterator[FigureName]:
    rates = session.publisher.rates
    if UNFOLLOWED in session.faults:
        yield FigureName.STEPS
    if rates.topology.data_parallel_size > 1:  # one rank's count, times the ranks
        yield from (FigureName.SAMPLES, FigureName.TOKENS)
    if rates.topology.data_parallel_size > 1 or session.setup.runs_behind_unseen:
        yield from (FigureName.GLOBAL_SAMPLES_PER_SECOND, FigureName.GLOBAL_TOKENS_PER_SECOND)
        yield from (FigureName.STEADY_SAMPLES_PER_SECOND, FigureName.STEADY_TOKENS_PER_SECOND)
    if rates.topology.mode is Mode.THREADS or ledger.training.totals.without_counters:
        yield FigureName.COUNTS
    if rates.flops and rates.flops.is_estimated and rates.mfu(ledger.training.steady) is not None:
        yield FigureName.MFU
    if any(finding.seconds_lost is not None for finding in findings):
        yield FigureName.SECONDS_LOST


def _absent(session: Session, ledger: Ledger) -> Iterator[tuple[FigureName, str]]:
    totals, rates = ledger.training.totals, session.publisher.rates
    if (why := session.tracer.why_no_trace()) and (totals.steps or not ledger.evaluation.totals.steps):
        yield FigureName.TRACES, why
    if not totals.steps:
        yield FigureName.THROUGHPUT, "no training step has finished"
        return
    if totals.without_samples:
        yield FigureName.SAMPLES, "the batch size cannot be told from a batch's shapes: pass batch_size_fn"
    if totals.without_tokens:
        yield FigureName.TOKENS, "the batches have no token ids; tokens_fn can count them"
    if ledger.training.steady is None:
        is_settled = ledger.training.warmup.is_settled
        why = "every step was warm-up, traced or probed" if is_settled else "compilation has not settled"
        yield FigureName.STEADY_SAMPLES_PER_SECOND, why
    if totals.busy_seconds is None:
        why = session.recorder.runtime.why_device_time_is_unknown() if totals.on_device else "nothing ran on a device"
        yield FigureName.DEVICE_BUSY_SECONDS, why
    if totals.on_device and not _has_counts(totals):
        cleared = "torch_xla's counters were cleared in most steps"
        yield FigureName.COUNTS, "this TorchTPU does not count its compiles" if totals.eager else cleared
    if session.publisher.memory.used_bytes is None:
        yield FigureName.MEMORY, "this runtime does not report device memory"
    if rates.flops is None:
        yield FigureName.MFU, "pass throughput_flops_per_sample or throughput_flops_per_token"
    elif peak_flops_per_device(rates.topology.device_kind) is None:
        yield FigureName.MFU, "this hardware has no published peak"


def _settings(session: Session) -> dict[str, Setting]:
    options = session.options
    settings: dict[str, object] = {name: getattr(options, name) for name in FLAG_FIELDS}
    settings["profiling_dir"] = options.profiling_dir and redacted(os.fspath(options.profiling_dir))
    settings["throughput_window_steps"] = session.window_steps
    if options.thresholds != Thresholds():
        usual = asdict(Thresholds())
        settings |= {
            f"thresholds.{name}": value for name, value in asdict(options.thresholds).items() if value != usual[name]
        }
    settings |= {"trainer": session.setup.trainer, **session.setup.settings}
    return {name: _plain(value) for name, value in settings.items()}


def _plain(value: object) -> Any:
    """What JSON can hold."""
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(getattr(value, "value", value))
