import math
import random

import pytest

from tests.unit.documents import HEALTHY, finding, job, merged, summary, window, windows, write_folder
from tests.unit.report.examples import trace_entry
from xla_callbacks.base.thresholds import Thresholds


@pytest.fixture
def findings(tmp_path):
    def findings(ranks, **limits):
        size = len(ranks)
        made = [
            rank if isinstance(rank, dict | None) else summary(rank, rank=number, world_size=size)
            for number, rank in enumerate(ranks)
        ]
        return merged([write_folder(tmp_path, filter(None, made))], Thresholds(**limits))["findings"]

    return findings


def spending(on_xla=True, **more):
    """Windows of a rank that spends this much more of each step in some parts."""
    return windows(parts={part: HEALTHY[part] + more.get(part, 0) for part in HEALTHY}, on_xla=on_xla)


def blocked(seconds, **keywords):
    """A rank that waits in a collective of its host."""
    return spending(tracing=seconds, **keywords)


def on_device(seconds):
    return spending(device_wait=seconds)


@pytest.mark.parametrize("part", ["input", "transfer", "compile", "tracing"])
def test_a_straggler_is_named_with_its_cause(findings, part):
    (found,) = findings([on_device(0.05), spending(**{part: 0.05}), on_device(0.05)])
    assert (found["kind"], found["severity"], found["rank"], found["topic"]) == ("straggler", "warning", 1, part)
    assert found["seconds_lost"] == pytest.approx(30 * 0.05)
    assert found["message"].startswith("rank 1 on host-0") and found["fix"] and len(found["remedies"]) == 1


@pytest.mark.parametrize("on_xla", [True, False])
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_that_wait_in_a_blocking_collective_are_not_blamed(findings, on_xla, size):
    (found,) = findings([*[blocked(0.2, on_xla=on_xla)] * (size - 1), spending(input=0.2, on_xla=on_xla)])
    assert (found["severity"], found["topic"], found["details"]["ranks"]) == ("critical", "input", [size - 1])


def test_the_one_fast_rank_is_not_blamed(findings):
    assert findings([blocked(0.2), spending(input=0.2), spending(input=0.2)]) == []


def test_waiting_while_the_main_rank_saves_blames_nobody(findings):
    assert findings([spending(), blocked(0.2), spending()]) == []


def test_input_that_hides_behind_the_device_blames_nobody(findings):
    hidden = windows(parts=HEALTHY | {"input": 0.052, "device_wait": 0.03}, device_busy_seconds=0.99)
    assert findings([spending(), hidden, spending()]) == []


def test_one_hiccup_blames_nobody(findings):
    steady, waiting, late = spending(), on_device(1), spending(input=1)
    assert findings([[*steady[:3], other[3]] for other in (waiting, late, waiting)]) == []


def test_a_tiny_delay_blames_nobody(findings):
    tiny = dict.fromkeys(HEALTHY, 0.0002)
    assert findings([windows(parts=tiny | {part: 0.004}) for part in ("device_wait", "input")]) == []


@pytest.mark.parametrize("seed", range(5))
def test_a_healthy_noisy_job_names_nobody(findings, seed):
    draw = random.Random(seed)

    def noisy(first_step):
        host = {part: HEALTHY[part] * draw.lognormvariate(0, 0.5) for part in ("input", "transfer", "tracing")}
        parts = HEALTHY | host | {"device_wait": 0.1 - sum(host.values())}
        return window(first_step, parts=parts, compiles=draw.randrange(2) * (first_step == 1))

    assert findings([[noisy(first_step) for first_step in range(1, 60, 10)] for _ in range(16)]) == []


def test_a_slow_device_is_told_by_its_trace(findings):
    def traced(collective):
        analysis = {
            "traced_steps": [1],
            "devices": [{"name": "TPU:0", "busy_seconds": 0.08, "collective_seconds": collective}],
        }
        return {"traces": [trace_entry(analysis)]}

    (found,) = findings([rank | traced(seconds) for rank, seconds in zip(job(3), (0.04, 0.04, 0.005), strict=True)])
    assert (found["rank"], found["topic"]) == (2, "device")


@pytest.mark.parametrize(("extra", "named"), [((0, 0.075, 0), []), ((0.03, 0.03, 0), [("device", 2)])])
def test_a_device_is_judged_by_its_median_traced_step(findings, extra, named):
    def traced(is_late):
        busy = [0.05 + seconds for seconds in extra]
        collective = [0.01 + seconds * (not is_late) for seconds in extra]
        device = {"name": "TPU:0", "busy_seconds": sum(busy), "collective_seconds": sum(collective)}
        device |= {"step_busy_seconds": busy, "step_collective_seconds": collective}
        return {"traces": [trace_entry({"devices": [device]})]}

    found = findings([rank | traced(rank["rank"] == 2) for rank in job(3)])
    assert [(each["topic"], each["rank"]) for each in found] == named


def test_a_straggler_absorbs_the_others_waiting_and_obeys_the_options(findings):
    ranks = [
        summary(on_device(0.05), world_size=2, findings=[finding("collective_bound")]),
        summary(spending(input=0.05), rank=1, world_size=2, findings=[finding("input_bound")]),
    ]
    assert [found["kind"] for found in findings(ranks)] == ["straggler", "input_bound"]
    assert [found["kind"] for found in findings(ranks, bound_fraction=math.inf)] == ["collective_bound", "input_bound"]
    ranks[0]["settings"] = {"profiling_silence": ["straggler"]}
    assert "straggler" not in [found["kind"] for found in findings(ranks)]


def test_the_same_finding_is_shown_once_at_its_worst(findings):
    ranks = [rank | {"findings": [finding(rank=rank["rank"], seconds_lost=rank["rank"])]} for rank in job(3)]
    ranks[0]["findings"].append(finding(topic="another"))
    assert [(found["seconds_lost"], found["details"]["ranks"]) for found in findings(ranks)] == [
        (2, [0, 1, 2]),
        (None, [0]),
    ]


@pytest.mark.parametrize(("key", "each"), [("compiles", 5), ("executions", 20)])
@pytest.mark.parametrize("steps", [40, 30])
def test_a_rank_with_other_graphs_is_named(findings, key, each, steps):
    records = [windows(), windows(steps, **{key: each}), windows()]
    (found,) = findings([summary(own, rank=rank, world_size=3, status="running") for rank, own in enumerate(records)])
    assert (found["kind"], found["severity"], found["topic"], found["rank"]) == ("rank_divergence", "warning", key, 1)
    assert found["details"]["values"] == {"1": each * steps // 10}


@pytest.mark.parametrize(
    ("odd", "said"),
    [
        ([{"compiles": 2, "executions": 40}, {}], [("executions", "warning", 0), ("compiles", "info", 0)]),
        ([{"compiles": 10, "executions": 40}, {}], [("compiles", "warning", 0)]),
        ([{"compiles": 10}, {"executions": 40}], [("compiles", "warning", 0), ("executions", "warning", 1)]),
    ],
)
def test_only_a_warning_about_a_ranks_compiles_explains_its_executions(findings, odd, said):
    found = findings([windows(**each) for each in (*odd, {})])
    assert [(each["topic"], each["severity"], each["rank"]) for each in found] == said


@pytest.mark.parametrize(
    ("statuses", "named"),
    [
        (("finished", "finished"), True),
        (("running", "finished"), True),
        (("finished", "running"), False),
        (("running", "running"), False),
        (("terminated", "terminated"), False),
    ],
)
def test_fewer_steps_diverge_only_on_a_rank_that_finished(findings, statuses, named):
    ranks = [*job(3, 40, status=statuses[0])[:2], job(3, 30, status=statuses[1])[2]]
    messages = [found["message"] for found in findings(ranks)]
    assert messages == ["rank 2 took 30 steps, where the usual rank took 40"] * named


def stalled(rank, function="step", *, step=41, activity="step", ongoing=True):
    stacks = {"MainThread": [{"file": "train.py", "line": 1, "function": function}]}
    details = {"step": step, "activity": activity, "seconds": 400.0, "ongoing": ongoing, "stacks": stacks}
    found = finding("stall", "critical", rank=rank, topic=activity, details=details)
    return job(3, status="running", findings=[found])[rank]


@pytest.mark.parametrize(
    ("others", "culprit", "sign"),
    [
        ("all_reduce", stalled(1, "read_shard"), "not in the collective"),
        ("all_reduce", job(3, status="running")[1], "no sign of life"),
        ("step", job(3, status="failed")[1], "ended before the others"),
        ("step", stalled(1, step=39), "earlier step"),
        *(
            ("step", stalled(1, activity=activity), "busy with something else")
            for activity in ("input", "compile", "evaluation", "saving", "trace", "other")
        ),
        ("all_reduce", None, "no files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stall_names_the_rank_that_never_arrived(findings, others, culprit, sign):
    (found,) = findings([stalled(0, others), culprit, stalled(2, others)])
    assert found["details"]["never_arrived"] == [1]
    assert found["message"].startswith("rank 1 never arrived") and sign in found["message"]
    assert found["rank"] == (1 if culprit and culprit["findings"] else 0)


def test_a_stuck_loader_is_blamed_before_the_other_watchdogs_have_fired(findings):
    quiet = job(3, status="running")
    (found,) = findings([quiet[0], stalled(1, activity="input"), quiet[2]])
    assert found["details"]["never_arrived"] == [1]


def test_a_stall_that_is_the_same_everywhere_blames_nobody(findings):
    (found,) = findings([stalled(rank, "all_reduce") for rank in range(3)])
    assert (found["details"]["never_arrived"], found["details"]["ranks"]) == ([], [0, 1, 2])


def test_a_stall_that_is_over_is_still_explained(findings):
    functions = ("barrier", "barrier", "sleep")
    (found,) = findings([stalled(rank, name, step=7, ongoing=False) for rank, name in enumerate(functions)])
    assert found["details"]["never_arrived"] == [2]


@pytest.mark.parametrize(("kind", "words"), [("saving", " (saving)"), ("evaluation", " (evaluation)"), ("other", "")])
def test_a_wait_for_another_ranks_pause_names_its_kind(findings, kind, words):
    paused = job(3, events=[{"kind": kind, "step": 40, "start_seconds": 4.0, "seconds": 400.0}])[0]
    (found,) = findings([paused, stalled(1, ongoing=False), stalled(2, ongoing=False)])
    assert found["severity"] == "info" and found["message"].endswith(f"for a pause of rank 0{words}")


def test_cpu_time_tells_python_that_runs_from_a_collective_that_blocks(findings):
    def rank(number, cpu_seconds):
        document = summary(blocked(0.2), rank=number, world_size=3)
        for period in (document["time"], document["steady_time"]):
            period["cpu_seconds"] = cpu_seconds * period["steps"]
        return document

    (found,) = findings([rank(0, 0.01), rank(1, 0.01), rank(2, 0.2)])
    assert (found["kind"], found["topic"], found["details"]["ranks"]) == ("straggler", "tracing", [2])
    assert findings([rank(0, 0.01), rank(1, 0.012), rank(2, 0.011)]) == []
