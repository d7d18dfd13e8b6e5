"""What the analysis of a trace holds. docs/trace-analysis.md describes each key."""

from msgspec import Struct


class TraceAnalysis(Struct, kw_only=True):
    """The figures and findings of one capture."""
