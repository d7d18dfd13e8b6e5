"""Scripted runs, as lists of steps. Commit 3751f88 wrote their summaries to tests/stored/scripted."""

PLAIN = {"fetch": 0.001, "trace": 0.002, "work": 0.001}
START = [{"compile": 1.0}] * 2
LONG = {"trace": 0.02, "work": 0.06}

# Each with its steps, and with whether a step's graph is launched in the next fetch.
SCRIPTS = {
    "healthy": ([*START, *[{}] * 198], False),
    "long_steps_with_pauses": (
        [*START, *[LONG] * 40, LONG | {"after": "save"}, *[LONG] * 30, LONG | {"after": "epoch"}, *[LONG] * 26],
        False,
    ),
    "late_read": ([*START, *[LONG] * 58, *[LONG | {"cut": True}] * 40], False),
    "fallback": ([*START, *[LONG | {"op": "aten::nonzero"}] * 58], False),
    "new_lengths": ([{"compile": 0.5, "length": 9 + 7 * step} for step in range(28)], False),
    "slow_loader": ([*START, *[{"fetch": 0.1}] * 58], False),
    "slow_loader_behind_a_device_loader": ([*START, *[{"fetch": 0.1}] * 58], True),
    "slowdown": ([*START, *[{"trace": 0.01, "work": 0.008}] * 98, *[{"trace": 0.03, "work": 0.02}] * 100], False),
}
