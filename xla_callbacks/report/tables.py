"""A run as flat tables. docs/python.md describes the columns, which programs rely on."""

from collections.abc import Callable, Iterator
from enum import Enum
from typing import Literal, TypeAlias

from xla_callbacks.base.errors import did_you_mean
from xla_callbacks.measure.windows import ratio, total
from xla_callbacks.report.figures import only_evaluated
from xla_callbacks.schema.merged import MergedRun
from xla_callbacks.schema.names import STEP_PARTS, CompileCause
from xla_callbacks.schema.run import BatchGroup, PartSeconds, Window

TableName = Literal["windows", "findings", "compiles", "ranks"]
Row: TypeAlias = dict[str, str | int | float | None]


def table(run: MergedRun, name: TableName) -> list[Row]:
    if name not in _TABLES:
        nearest = did_you_mean(str(name), _TABLES)
        raise ValueError(f"a run has no table {name!r}, only {', '.join(_TABLES)}{nearest}")
    return [
        {column: value.value if isinstance(value, Enum) else value for column, value in row.items()}
        for row in _TABLES[name](run)
    ]


def _windows(run: MergedRun) -> Iterator[Row]:
    if run.evaluation and only_evaluated(run):
        return map(_window_of_batches, run.evaluation.windows)
    return map(_window, run.throughput.windows)


def _window(window: Window) -> Row:
    return {
        **_picked(window, "first_step last_step steps steady_steps start_seconds seconds samples tokens"),
        "samples_per_second": window.samples_per_second,
        "tokens_per_second": ratio(window.tokens, window.seconds),
        "step_seconds": ratio(window.seconds, window.steps),
        **_parts(window.parts),
        **_picked(window, "input_seconds device_busy_seconds compiles executions device_reads"),
        **_picked(window.memory, "used_bytes peak_bytes limit_bytes host_bytes"),
    }


def _window_of_batches(group: BatchGroup) -> Row:
    """The columns of a window of steps, of which a window of batches knows few."""
    rates = {"samples": group.samples_per_second, "tokens": group.tokens_per_second}
    return {
        **dict.fromkeys(_window(Window(first_step=0, last_step=0))),
        **{unit: None if rate is None else round(rate * group.seconds) for unit, rate in rates.items()},
        **_picked(group, "seconds samples_per_second tokens_per_second compile_seconds"),
        "steps": group.batches,
        "step_seconds": ratio(group.seconds, group.batches),
    }


def _findings(run: MergedRun) -> Iterator[Row]:
    for finding in run.findings:
        site = finding.sites[0] if finding.sites else None
        yield {
            **_picked(finding, "severity kind phase message fix count seconds_lost projected_seconds_lost"),
            **_picked(finding, "first_step stopped_step rank"),
            "site": f"{site.file}:{site.line}" if site else None,
            "source": site.source if site else None,
        }


def _compiles(run: MergedRun) -> Iterator[Row]:
    for each in run.compile_causes or ():
        yield _picked(each, "cause count seconds first_step")
    count = total([run.counts.compiles, run.evaluation.compiles if run.evaluation else 0])
    if run.compile_causes is None and count:  # release 0.1.0 only counted them
        yield {"cause": CompileCause.UNKNOWN, "count": count, "seconds": None, "first_step": None}


def _ranks(run: MergedRun) -> Iterator[Row]:
    for rank in run.rank_table:
        evaluated: Row = {"steps": rank.evaluation_batches or 0, "samples": rank.evaluation_samples}
        yield {
            **_picked(rank, "rank host status attempt steps last_step samples compiles executions step_seconds"),
            **_parts(rank.parts),
            **_picked(rank, "input_seconds collective_seconds"),
            **(evaluated if only_evaluated(run) else {}),
        }


def _picked(record: object, columns: str) -> Row:
    return {column: getattr(record, column) for column in columns.split()}


def _parts(parts: PartSeconds | None) -> Row:
    """Where these are unknown the wait for input may still be known, so its own figure replaces this one."""
    return {f"{part}_seconds": (parts or {}).get(part) for part in STEP_PARTS}


_TABLES: dict[str, Callable[[MergedRun], Iterator[Row]]] = {
    "windows": _windows,
    "findings": _findings,
    "compiles": _compiles,
    "ranks": _ranks,
}
