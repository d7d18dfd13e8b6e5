"""What a running job prints. It goes to stderr, so that the job's own output stays as it was."""

import sys

from xla_callbacks.report import lines
from xla_callbacks.report.closing import closing
from xla_callbacks.report.screen import Screen, line, write
from xla_callbacks.report.views.findings import card
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.run import Summary


def print_finding(finding: Finding) -> None:
    # It starts on a line of its own, since a progress bar has probably left the cursor in the middle of one.
    write([line(), line(("xla-callbacks:", "dim")), *lines.card(card(finding), Screen.of(sys.stderr))], sys.stderr)


def print_closing(summary: Summary, location: str) -> None:
    write(closing(summary, location, Screen.of(sys.stderr)), sys.stderr)


def finding_text(finding: Finding) -> str:
    """A finding as plain text, for loggers."""
    return "\n".join(text.plain.rstrip() for text in lines.card(card(finding), Screen()))
