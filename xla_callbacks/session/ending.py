"""What is done once training is over: how it ended is put down, its traces are analysed, and the page is written."""

import os
import sys
from typing import Any

from xla_callbacks.probes import notebook
from xla_callbacks.schema import codec
from xla_callbacks.schema.names import Status
from xla_callbacks.schema.run import Failure, OutOfMemory, Summary
from xla_callbacks.schema.trace import TraceAnalysis
from xla_callbacks.session.session import Session
from xla_callbacks.storage.writer import RunWriter

_TRACES_TO_ANALYSE = 3  # `xla-callbacks report` does the others


def analyse_own_traces(session: Session, writer: RunWriter) -> None:
    traces = [trace for trace in writer.traces if trace.analysis is None]
    for trace in traces[:1] + traces[1:][1 - _TRACES_TO_ANALYSE :]:
        if os.path.exists(path := writer.local_path(trace.path)):
            with session.faults.guard("analysing the trace"):
                from xla_callbacks.traces.document import analyse_traces

                setup, thresholds = session.setup, session.options.thresholds
                analysis = analyse_traces(
                    [path],
                    thresholds=thresholds,
                    device_kind=setup.topology.device_kind,
                    trainer=setup.trainer,
                    runtime=setup.runtime,
                )
                if notebook.shell():  # only this process knows the cells behind the trace's file names
                    analysis = codec.checked(_with_cells(codec.as_dict(analysis)), TraceAnalysis)
                writer.set_analysis(trace.path, analysis)


def _with_cells(value: Any) -> Any:
    """A document's plain values, with each site that lies in a notebook named by its cell."""
    match value:
        case {"file": str(file), "line": int(line), "function": str(name)} if cell := notebook.cell_line(file, line):
            place = {"file": cell.file, "line": cell.line, "function": notebook.function_in_cell(name)}
            return value | place | {"source": cell.text.strip() or None}
        case dict():
            return {key: _with_cells(each) for key, each in value.items()}
        case list():
            return [_with_cells(each) for each in value]
    return value


def write_page(session: Session, writer: RunWriter, summary: Summary) -> str | None:
    if session.placement.rank == 0:
        with session.faults.guard("writing report.html"):
            from xla_callbacks.report.page import render_page

            writer.add_page(html := render_page(summary, writer.location))
            return html
    return None


def failure(error: BaseException, step: int, session: Session, *, ran_out_of_memory: bool) -> Failure:
    if not ran_out_of_memory:
        return Failure(type(error).__name__, step)
    shapes = {array.path: list(array.shape) for array in session.batches.latest.arrays}
    return Failure(type(error).__name__, step, OutOfMemory(session.publisher.memory, shapes or None))


def uncaught_error() -> BaseException | None:
    """The exception that is ending the interpreter. In a notebook or at a prompt it may be an old one."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def status_after(error: BaseException | None) -> Status:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return Status.FINISHED
    return Status.INTERRUPTED if isinstance(error, KeyboardInterrupt) else Status.FAILED
