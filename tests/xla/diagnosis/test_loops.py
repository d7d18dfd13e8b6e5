"""Each kind of fault is found on its line, in a hand-written loop, and healthy loops raise no alarm."""

import pytest

from tests.xla.harness import alarms, fresh, runtime_facts


def train(name, *, profiled=True, with_facts=False, **options):
    import contextlib
    import inspect
    import random

    import torch

    from tests.xla.diagnosis import graph_loops, healthy_loops, pace_loops, reading_loops
    from xla_callbacks import Profiler

    torch.manual_seed(0)
    random.seed(0)
    loop = (vars(graph_loops) | vars(healthy_loops) | vars(pace_loops) | vars(reading_loops))[name]
    with Profiler(profiling_dir="run", **options) if profiled else contextlib.nullcontext() as profiler:
        model = loop(profiler.steps if profiled else iter)
    lines, first = inspect.getsourcelines(getattr(loop, "marked", loop))
    return {
        "summary": profiler.summary() if profiled else None,
        "line": next((first + n for n, line in enumerate(lines) if line.rstrip().endswith("# here")), None),
        "facts": runtime_facts(model.network) if with_facts else None,
    }


MID_STEP = "in mid-step, which cuts the graph, once in every step"
READS = ["formats", "prints", "to_numpy", "to_list", "asserts", "to_cpu", "copies", "takes_the_larger", "compares"]
# A loop, the kinds of all its alarms, and words from the message or fix of the first kind.
FAULTS = [
    *((name, ["host_sync"], MID_STEP) for name in READS),
    ("reads_inside_a_module", ["host_sync"], MID_STEP),
    ("reads_each_gradient", ["host_sync"], "4 times in every step"),
    ("reads_in_a_backward_hook", ["host_sync"], "a gradient hook"),
    ("reads_every_fourth_step", ["host_sync"], "in 16 of 64 steps"),
    ("reads_now_and_then", ["host_sync"], "of 64 steps"),
    ("reads_after_the_barrier", ["host_sync"], "after the barrier"),
    ("reads_behind_the_device_loader", ["host_sync"], MID_STEP),
    ("reads_for_a_while", ["host_sync"], "in every step from 101 to 130"),
    ("reads_beside_logging", ["host_sync"], "in mid-step"),
    ("reads_under_dynamo", ["host_sync"], MID_STEP),
    ("counts_unique_labels", ["cpu_fallback"], "aten::_unique2"),
    ("selects_by_mask", ["cpu_fallback"], "its result changes shape"),
    ("takes_a_median", ["cpu_fallback"], "aten::median"),
    ("falls_back_every_fifth_step", ["cpu_fallback"], "in 13 of 64 steps"),
    ("falls_back_and_reads", ["cpu_fallback", "host_sync"], "aten::histc"),
    ("grows_a_tensor", ["recompilation"], "cat works on a tensor whose shape changes (f32["),
    ("crops_at_random", ["recompilation"], "indexing gets a Python value that changes"),
    ("anneals_an_exponent", ["recompilation"], "pow gets a Python value that changes"),
    ("rolls_by_the_step", ["recompilation"], "roll gets a Python value that changes"),
    ("unrolls_ever_deeper", ["recompilation"], "tanh runs more often in some steps"),
    ("recompiles_late", ["recompilation"], "30 of 150 steps"),
    ("recompiles_every_third_step", ["recompilation"], "assignment by index gets a Python value that changes"),
    ("recompiles_beside_buckets", ["recompilation"], "assignment by index gets a Python value that changes"),
    ("nested_field_varies", ["recompilation"], "audio.frames changes in dimension 1: 24 sizes from 9 to 124"),
    ("batch_size_varies", ["recompilation"], "keep the batch size fixed"),
    ("varies_and_reads", ["recompilation", "host_sync"], "changes in dimension 0"),
    ("loader_stalls_every_fourth_batch", ["input_bound"], "num_workers above 0"),
    ("slow_behind_the_device_loader", ["input_bound"], "raise num_workers from 0"),
    ("loader_slows_down", ["input_bound"], "waiting for input"),
    ("python_slows_down", ["slowdown"], "building the graph grew"),
    ("copies_a_table_in_every_step", ["transfer_bound"], "copying to the device"),
    ("has_no_barrier_but_reads", ["missing_barrier"], "each read compiles"),
    ("has_no_barrier", ["missing_barrier"], "nothing runs"),
    ("accumulates_without_saying_so", ["missing_barrier"], "steps(loader, accumulation=16)"),
    ("stays_on_the_cpu", ["not_on_xla"], '.to("xla")'),
]
# A busy machine does slow down, which these run long enough to show.
LONG_LOOPS = ["reads_every_fourth_step", "reads_now_and_then", "falls_back_every_fifth_step", "reads_for_a_while"]
LONG = {"profiling_silence": "slowdown"}
HEALTHY = [
    "with_schedule_and_clipping",
    "with_short_last_batches",
    "with_eight_buckets",
    "with_logging_every_tenth_step",
    "with_set_up_work",
    "with_two_optimizers_in_turn",
    "with_one_hiccup",
    "with_a_slow_first_batch",
    "unfreezing_in_stages",
    "under_dynamo",
]


@pytest.mark.parametrize(("name", "kinds", "words"), FAULTS, ids=[name for name, *_ in FAULTS])
def test_a_fault_is_found_on_its_line(name, kinds, words):
    outcome = fresh(train, name, **(LONG if name in LONG_LOOPS else {}))
    found = alarms(outcome.value["summary"])
    assert sorted(finding["kind"] for finding in found) == sorted(kinds), found
    finding = next(finding for finding in found if finding["kind"] == kinds[0])
    assert words in f"{finding['message']} {finding['fix']}"
    assert [site["line"] for site in finding["sites"][:1]] == [line for line in [outcome.value["line"]] if line]
    assert kinds[0] in outcome.output
    assert name != "varies_and_reads" or {each["topic"] for each in found} == {""}  # or the read is said twice
    assert outcome.warnings == [] or name == "stays_on_the_cpu"
    symptoms = [each["kind"] for each in outcome.value["summary"]["findings"] if each["severity"] == "info"]
    assert "recompilation" not in symptoms or kinds[0] not in ("missing_barrier", "cpu_fallback")


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loop_raises_no_alarm(name):
    found = alarms(fresh(train, f"healthy_{name}").value["summary"])
    assert [finding for finding in found if finding["kind"] != "slowdown"] == []  # a busy machine does slow down


@pytest.mark.parametrize(
    "name",
    ["reads_each_gradient", "reads_under_dynamo", "falls_back_and_reads", "grows_a_tensor", "writes_into_a_ring"],
)
def test_a_probe_changes_nothing(name):
    bare, profiled = (fresh(train, name, profiled=on, with_facts=True).value for on in (False, True))
    assert profiled["summary"]["overhead"]["probe_seconds"] > 0
    assert profiled["facts"] == bare["facts"]


def test_a_finding_says_when_it_stopped():
    (finding,) = alarms(fresh(train, "reads_for_a_while", **LONG).value["summary"])
    assert (finding["first_step"], finding["stopped_step"], finding["count"]) == (101, 130, 30)


@pytest.mark.parametrize(("silence", "left"), [("host_sync", "cpu_fallback"), ("graph_loops.py:{line}", "host_sync")])
def test_a_kind_or_a_site_can_be_silenced(silence, left):
    line = fresh(train, "falls_back_and_reads", profiled=False).value["line"]
    outcome = fresh(train, "falls_back_and_reads", profiling_silence=silence.format(line=line))
    assert [finding["kind"] for finding in alarms(outcome.value["summary"])] == [left]


def train_under_a_debugger(name):
    import sys

    def hook(frame, event, argument):
        return None

    sys.settrace(hook)
    summary = train(name)["summary"]
    return summary, sys.gettrace() is hook


@pytest.mark.parametrize(("name", "has_site"), [("formats", True), ("to_cpu", True), ("asserts", None)])
def test_a_debuggers_hook_stays_in_place(name, has_site):
    summary, kept = fresh(train_under_a_debugger, name).value
    (finding,) = alarms(summary)
    assert kept
    assert finding["kind"] == "host_sync" and has_site in (None, bool(finding["sites"]))
    assert all(site["source"].endswith("# here") for site in finding["sites"])


SCRIPT = """
from tests.xla.diagnosis.loops import Model, data
model = Model()
for batch in profiler.steps(data()):
    loss = model.loss(batch)
    loss.item()
    model.update(loss)
"""


def train_from_text(file_name):
    from xla_callbacks import Profiler

    with Profiler(profiling_dir="run") as profiler:
        exec(compile(SCRIPT, file_name, "exec"), {"profiler": profiler, "__name__": "__main__"})
    return profiler.summary()


@pytest.mark.parametrize("file_name", ["<stdin>", "<ipython-input-3-1f2e>", "deleted.py"])
def test_code_without_a_source_file_still_gets_its_line(file_name):
    (finding,) = alarms(fresh(train_from_text, file_name).value)
    site = finding["sites"][0]
    assert (site["file"], site["line"], site["source"]) == (file_name, 6, None)
