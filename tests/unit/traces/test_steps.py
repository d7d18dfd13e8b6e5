"""Steps without markers, the time of a step, and when a device was being recorded."""

import pytest
from pytest import approx

from tests.unit.traces.builders import TPU, Recording, training

LAUNCH = "ScheduleSyncTensorsGraph"


def in_a_row(programs, gap=0):
    """Runs of the programs, one after another. A capital letter takes 10 ms, and a small one 0.1 ms."""
    recording, now = Recording(), 0
    for name in programs:
        length = 10 if name[0].isupper() else 0.1
        recording.run(name, now, length / 2, length / 2)
        now += length + gap
    return recording


@pytest.mark.parametrize(
    ("programs", "steps", "milliseconds"),
    [
        ("AAAA", 4, 10),
        ("ABCABCABC", 3, 30),  # forward, backward, optimizer
        ("AAAOAAAOAAAO", 3, 40),  # gradient accumulation
        ("AAAlAAAlAAAl", 9, 10.025),  # a small graph on logging steps
        ("IAAAAE", 4, 10),  # something before and after the loop
        ([f"Step({shape})" for shape in (1, 2, 2, 3, 1, 3, 3, 2)], 8, 10),  # batches of several shapes
        (["F(1)", "F(2)"] * 4, 4, 20),  # two programs of one name
    ],
)
def test_steps_are_inferred_from_the_programs_that_repeat(analyse, programs, steps, milliseconds):
    document = analyse(in_a_row(programs))
    assert (len(document["steps"]), document["steps_inferred"]) == (steps, True)
    assert document["step_seconds"] == approx(milliseconds / 1e3)
    assert "inferred" in document["notes"][0]


@pytest.mark.parametrize("programs", ["A", "ABC", "Abbb"])
def test_no_steps_are_made_up_where_the_work_does_not_repeat(analyse, programs):
    document = analyse(in_a_row(programs))
    assert (document["steps"], document["step_seconds"], document["steps_inferred"]) == ([], None, False)


def test_an_inferred_step_includes_the_idle_time_after_it(analyse):
    document = analyse(in_a_row("AAAA", gap=30))
    assert document["step_seconds"] == approx(0.04)
    assert [finding["kind"] for finding in document["findings"]] == ["host_bound"]


def cut_at_both_ends():
    """The device is recorded from 90 ms, in the middle of a run, until 170 ms, in the middle of another."""
    recording = Recording().add(TPU, "XLA Modules", "A", 20, 100).op("A_op.1", "convolution fusion", 90, 100)
    for start in (100, 120, 140):
        recording.run("A", start, 10, 10)
    return recording.add(TPU, "XLA Modules", "A", 160, 300).op("A_op.0", "convolution fusion", 160, 170)


def test_partial_runs_and_unrecorded_time_are_left_out(analyse):
    document = analyse(cut_at_both_ends().host("StepMarker", 0, 250))
    assert (len(document["steps"]), document["step_seconds"], document["seconds"]) == (3, 0.02, 0.08)
    assert (document["device_busy_fraction"], document["findings"], document["idle_gaps"]) == (1, [], [])
    assert document["hosts"][0]["unrecorded_seconds"] == 0.17
    assert "start 90 ms after" in document["notes"][1] and "end 80 ms before" in document["notes"][2]


def test_marked_steps_that_the_devices_recording_missed_are_left_out(analyse):
    recording = cut_at_both_ends()
    for number in range(10):
        recording.step(number, 20 * number, 20 * number + 20).host(LAUNCH, 20 * number, 20 * number + 0.1)
    document = analyse(recording)
    assert (document["traced_steps"], document["device_busy_fraction"]) == ([5, 6, 7], 1)
    assert not document["steps_inferred"] and "Left out 7 steps" in document["notes"][0]


@pytest.mark.parametrize("before", ["XLAGraphExecutor::Compile", "data_loading"])
def test_time_before_the_first_op_counts_when_the_host_explains_it(analyse, before):
    assert analyse(Recording().host(before, 0, 70).run("A", 70, 30))["device_busy_fraction"] == 0.3


def test_a_marked_steps_time_runs_to_the_next_or_is_the_devices(analyse):
    assert analyse(training())["step_seconds"] == 0.1
    loader_between = Recording().step(1, 0, 10).step(2, 15, 25).step(3, 30, 40).step(4, 45, 55).step(5, 900, 910)
    assert analyse(loader_between)["step_seconds"] == 0.015
    ahead = Recording()
    for index in range(3):
        ahead.step(index, index, index + 1).host(LAUNCH, index + 0.5, index + 0.6).run("A", 1 + 30 * index, 30)
    assert analyse(ahead.host("eval", 3, 4, step_num=3))["step_seconds"] == 0.03


def test_a_gpus_steps_are_inferred_from_the_ops_of_its_program(analyse):
    recording = Recording()
    for start in range(0, 40, 10):
        for index, name in enumerate(["first", "looped", "looped", "looped", "last"]):
            recording.add("/device:GPU:0", "Stream #1", name, start + index, start + index + 1, hlo_module="step")
    document = analyse(recording)
    assert (len(document["steps"]), document["step_seconds"]) == (4, 0.01)
