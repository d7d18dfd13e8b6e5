"""report.html: one file, with no script and nothing to fetch."""

import functools

import jinja2
from markupsafe import Markup, escape

from xla_callbacks.base.text import percent, plain
from xla_callbacks.report.views.document import report_on
from xla_callbacks.schema.run import Summary
from xla_callbacks.schema.trace import TraceAnalysis


def render_page(document: Summary | TraceAnalysis, location: str, *, compact: bool = False) -> str:
    return _environment().get_template("page.html").render(report=report_on(document, location), compact=compact)


def render_frame(run: Summary, location: str, *, caption: str) -> str:
    """The page as a piece of another, such as a notebook."""
    page = escape(render_page(run, location, compact=True))  # as an attribute, which keeps its line breaks
    return _environment().get_template("frame.html").render(page=page, caption=caption)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("xla_callbacks.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=percent, css=_css_percent, kind=lambda block: type(block).__name__)
    return environment


def _visible(value: object) -> object:
    """Autoescape stops markup. This stops what it lets through: characters that reorder text or cannot be encoded."""
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _css_percent(fraction: float) -> str:
    return f"{100 * min(max(fraction, 0), 1):.2f}%"
