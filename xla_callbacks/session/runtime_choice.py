"""Decides which runtime a run observes."""

from xla_callbacks.base.faults import Faults
from xla_callbacks.base.options import Options
from xla_callbacks.runtime.connect import connect
from xla_callbacks.runtime.protocol import Runtime
from xla_callbacks.session.context import Context


def choose_runtime(options: Options, context: Context, faults: Faults) -> Runtime:
    return connect(faults)
