"""Writes findings and the report to the experiment trackers that every trainer's loggers wrap."""

import textwrap
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from xla_callbacks.schema.findings import Finding
from xla_callbacks.session.context import Logger

Metrics = Callable[[dict[str, float], int], object]
_FOLDER = "xla_profile"
# By the id of a tracker's run, which may outlast one of ours. Each write replaces the table or the file.
_findings: dict[str, list[list[Any]]] = defaultdict(list)


def tensorboard(name: str, metrics: Metrics, writer: Callable[[], Any]) -> Logger:
    def finding(found: Finding, text: str, step: int) -> None:
        # Indented, so that Markdown leaves source lines alone.
        writer().add_text(f"xla/findings/{found.kind}", textwrap.indent(text, "    "), step)

    return Logger(name, metrics, finding)


def weights_and_biases(name: str, metrics: Metrics, run: Callable[[], Any]) -> Logger:
    def finding(found: Finding, text: str, step: int) -> None:
        import wandb

        rows = _findings[run().id]
        rows.append([step, found.severity.value, found.kind.value, text])
        # In the summary, which takes no step of the run's history.
        run().summary["xla/findings_table"] = wandb.Table(["step", "severity", "kind", "text"], [*rows])

    def report(html: str) -> None:
        import wandb

        artifact = wandb.Artifact(f"{_FOLDER}-{run().id}", type="report")
        with artifact.new_file("report.html", encoding="utf-8") as file:
            file.write(html)
        run().log_artifact(artifact)

    return Logger(name, metrics, finding, report)


def mlflow(name: str, metrics: Metrics, run_id: Callable[[], str], client: Callable[[], Any] | None = None) -> Logger:
    """Without a `client`, the run is at MLflow's current tracking address."""

    def write(text: str, file: str) -> None:
        import mlflow

        (client or mlflow.MlflowClient)().log_text(run_id(), text, f"{_FOLDER}/{file}")

    def finding(found: Finding, text: str, step: int) -> None:
        rows = _findings[run_id()]
        rows.append([step, text])
        write("\n".join(f"step {step}\n{text}\n" for step, text in rows), "findings.txt")

    return Logger(name, metrics, finding, lambda html: write(html, "report.html"))


def is_a(instance: object, class_name: str) -> bool:
    """`isinstance` without importing a tracker that the run does not use."""
    return any(kind.__name__ == class_name for kind in type(instance).__mro__)
