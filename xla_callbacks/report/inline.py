"""A run as the value of a Python expression: in one line, or as its report in a notebook's cell."""

from xla_callbacks.base.text import counted, number, plain
from xla_callbacks.report.views.words import joined
from xla_callbacks.schema.live import Life
from xla_callbacks.schema.merged import MergedRun
from xla_callbacks.schema.run import Summary


def in_a_line(run: Summary) -> str:
    """'finished, 40 steps, 812 samples/s steady, problems: host_sync'."""
    life = run.liveness if isinstance(run, MergedRun) else None
    steady = run.throughput.steady_samples_per_second
    batches = run.evaluation.batches if run.evaluation and not run.steps else 0
    kinds = dict.fromkeys(finding.kind for finding in run.findings if finding.is_problem)
    return plain(
        joined(
            "probably killed" if life and life.state is Life.DEAD else run.status,
            counted(batches, "evaluation batch", "evaluation batches") if batches else counted(run.steps, "step"),
            len(run.ranks) > 1 and counted(len(run.ranks), "rank"),
            steady and f"{number(steady)} samples/s steady",
            kinds and f"problems: {joined(*kinds)}",
        )
    )


def in_a_cell(run: Summary, location: str) -> str:
    from xla_callbacks.report.page import render_frame

    return render_frame(run, location, caption=in_a_line(run))
