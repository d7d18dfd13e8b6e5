"""The main faults are found under the real trainers, in training and in evaluation."""

import pytest

from tests.xla.harness import alarms, fresh, runtime_facts


def train(trainer, fault, *, profiled=True):
    import importlib

    def make_profiler(name):
        return importlib.import_module(f"xla_callbacks.integrations.{name}").XLAProfiler() if profiled else None

    model, profiler = importlib.import_module(f"tests.xla.diagnosis.{trainer}_runs").train(fault, make_profiler)
    return alarms(profiler.summary()) if profiled else None, runtime_facts(model)


both_trainers = pytest.mark.parametrize("trainer", ["lightning", "huggingface"])


@both_trainers
@pytest.mark.parametrize(
    ("fault", "kind", "phase"),
    [
        ("read", "host_sync", "train"),
        ("fallback", "cpu_fallback", "train"),
        ("index", "recompilation", "train"),
        ("evaluation_read", "host_sync", "eval"),
    ],
)
def test_a_fault_is_found_on_its_line_and_the_probe_changes_nothing(trainer, fault, kind, phase):
    (finding,), facts = fresh(train, trainer, fault).value
    assert (finding["kind"], finding["phase"]) == (kind, phase)
    assert finding["sites"][0]["source"].endswith(f"# {fault}")
    assert facts == fresh(train, trainer, fault, profiled=False).value[1]


@both_trainers
def test_the_trainers_own_logging_is_not_counted_as_the_users_reads(trainer):
    (finding,), _ = fresh(train, trainer, "read").value
    assert finding["count"] == 24


@both_trainers
def test_a_healthy_run_with_an_evaluation_raises_no_alarm(trainer):
    assert fresh(train, trainer, None).value[0] == []


def test_outputs_joined_on_the_device_are_found_in_lightnings_validation():
    (finding,), _ = fresh(train, "lightning", "joined").value
    assert (finding["kind"], finding["phase"]) == ("recompilation", "eval")
    assert finding["sites"][0]["source"].endswith("# joined")
