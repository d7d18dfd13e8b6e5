"""Whatever a trace holds, its parts add up, and no overlap exceeds either of its sides."""

import random

import pytest
from pytest import approx

from tests.unit.traces.builders import TPU, Recording, write
from xla_callbacks.report.page import render_page
from xla_callbacks.traces.comparison import compare_traces

CATEGORIES = ["convolution", "loop fusion", "all-reduce", "copy-done", "data formatting", "custom-call", "while"]
KERNELS = ["sgemm", "add_kernel", "ncclAllReduce", "MemcpyH2D", "MemcpyD2H", "dot", "call.1", "copy"]
ON_THE_HOST = [
    "data_loading",
    "StepMarker",
    "TensorCollectionBarrier",
    "ScheduleSyncTensorsGraph",
    "XLAGraphExecutor::Compile",
    "PjRtComputationClient::TransferToDevice",
    "PjRtComputationClient::TransferFromDevice",
    "AllocateDestinationBuffer",
]
SLACK = 2e-8  # each figure is rounded to a nanosecond


def spans(rng, count, longest=15):
    return [(start := rng.randrange(400) / 4, start + rng.randrange(4 * longest) / 4) for _ in range(count)]


def at_random(seed):
    rng, recording = random.Random(seed), Recording()
    for span in spans(rng, rng.randrange(10)):
        recording.host(rng.choice(ON_THE_HOST), *span, thread=rng.choice(["python", "python", "loader"]))
    for number, span in enumerate(sorted(spans(rng, rng.choice([0, 0, 5]), 30))):
        recording.step(number, *span)
    for span in spans(rng, rng.randrange(1, 25)):
        name, category = rng.choice(KERNELS), rng.choice(CATEGORIES)
        if seed % 3 == 0:
            costs = {"flops": rng.randrange(10**11), "bytes_accessed": rng.randrange(10**9)}
            recording.op(category, category, *span, rng.choice([TPU, "/device:TPU:1"]), **costs)
            recording.add(TPU, "Async XLA Ops", "start", *spans(rng, 1, 60)[0], hlo_category=rng.choice(CATEGORIES))
        elif seed % 3 == 1:
            recording.add("/device:GPU:0", f"Stream #{rng.randrange(3)}", name, *span, hlo_module=rng.choice("ab"))
        else:
            recording.host(name, *span, thread=f"pool {rng.randrange(3)}", hlo_op=name, _p=rng.randrange(9))
            recording.host("end: op", *spans(rng, 1, 1)[0], thread="pool", _c=rng.randrange(30))
    if seed % 3 == 0:
        recording.stats[TPU] = {"peak_teraflops_per_second": 100.0, "peak_hbm_bw_gigabytes_per_second": 1000.0}
        for start in range(rng.randrange(20), 100, 20):
            recording.add(TPU, "XLA Modules", rng.choice("aab"), start, start + 19)
    return recording


def at_most(value, *sides):
    return all(-SLACK <= (value or 0) <= (side or 0) + SLACK for side in sides)


def assert_consistent(document):
    for host in document["hosts"]:
        assert sum(host["parts"].values()) == approx(host["seconds"], abs=SLACK)
        assert at_most(host["overlap_seconds"], host["busy_seconds"], host["device_busy_seconds"])
        assert at_most(host["allocation_wait_seconds"], host["seconds"])
        if idle := host["idle_parts"]:
            assert sum(idle.values()) + host["device_busy_seconds"] == approx(host["seconds"], abs=SLACK)
            assert all(at_most(seconds, host["parts"][part]) for part, seconds in idle.items())
    for device in document["devices"]:
        classes, overlap, working = device["classes"], device["overlap"], device["busy_seconds"]
        computing = classes["matrix"] + classes["vector"] + classes["other"]
        assert sum(device["busy_classes"].values()) == approx(working, abs=SLACK)
        assert working + (device["async_seconds"] or 0) + device["idle_seconds"] == approx(
            document["seconds"], abs=SLACK
        )
        assert at_most(overlap["matrix_vector"], classes["matrix"], classes["vector"])
        assert at_most(overlap["compute_collective"], computing, classes["collective"])
        assert at_most(overlap["compute_data_movement"], computing, classes["data_movement"])
        assert at_most(device["exposed_collective_seconds"], device["collective_seconds"], document["seconds"])
        assert at_most(device["copy_wait_seconds"], classes["data_movement"], document["seconds"])
        assert at_most(device["bfloat16_saving_seconds"], (device["memory_bound_seconds"] or 0) / 2)
        assert at_most(
            (device["memory_bound_seconds"] or 0) + (device["compute_bound_seconds"] or 0), sum(classes.values())
        )
        assert at_most(device["roofline_fraction"], 1) and at_most(device["busy_fraction"], 1)
        if work := device["background"]:
            assert at_most(work["hidden_copy_seconds"], work["copy_seconds"], computing, document["seconds"])
            assert at_most(work["hidden_collective_seconds"], work["collective_seconds"], computing)
    for step in document["steps"]:
        assert sum(step["parts"].values()) == approx(step["seconds"], abs=SLACK)
        assert at_most(step["overlap_seconds"], step["seconds"], step["device_busy_seconds"])
    assert sum(op["fraction"] or 0 for op in document["top_ops"]) <= 1.0001
    assert all(at_most(finding["seconds_lost"], document["seconds"]) for finding in document["findings"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", range(0, 150, 50))
def test_figures_agree_with_each_other(analyse_xplane, first):
    for seed in range(first, first + 50):
        assert_consistent(analyse_xplane(at_random(seed)))


def test_the_parts_of_a_comparison_add_up_to_its_difference(tmp_path):
    for seed in range(20):
        paths = [[write(tmp_path / str(side), at_random(seed + side).xplane())] for side in (0, 33)]
        comparison = compare_traces(*paths)
        for parts in filter(None, (comparison.device_parts, comparison.host_parts)):
            assert sum(part.change for part in parts) == approx(comparison.total.change, abs=SLACK)
        assert "None" not in render_page(comparison.before, "t")
