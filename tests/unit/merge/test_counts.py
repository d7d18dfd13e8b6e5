import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.unit.documents import job, merged, summary, windows, write_folder


def ranks_with(batches, steps=40, copies=None, **changes):
    size, copies = len(batches), copies or len(batches)
    return [
        summary(windows(each, batch=batch, copies=copies), rank=rank, world_size=size, copies=copies, **changes)
        for rank, (batch, each) in enumerate(
            zip(batches, steps if isinstance(steps, list) else [steps] * size, strict=True)
        )
    ]


@given(st.lists(st.tuples(st.integers(1, 64), st.integers(1, 45)), min_size=2, max_size=5))
def test_samples_are_exact_and_the_windows_add_up(ranks):
    batches, steps = map(list, zip(*ranks, strict=True))
    with tempfile.TemporaryDirectory() as folder:
        run = merged([write_folder(Path(folder), ranks_with(batches, steps))])
    samples = sum(batch * each for batch, each in ranks)
    assert run["samples"] == samples == sum(window["samples"] for window in run["throughput"]["windows"])
    assert (run["tokens"], run["estimated"]) == (128 * samples, [])
    assert run["throughput"]["global_samples_per_second"] == pytest.approx(samples / run["seconds"])
    assert [row["samples"] for row in run["rank_table"]] == [batch * each for batch, each in ranks]


def test_rates_count_every_rank(tmp_path):
    rates = merged([write_folder(tmp_path, ranks_with([8, 4]))])["throughput"]
    assert (rates["steady_samples_per_second"], rates["steady_samples_per_second_per_device"]) == pytest.approx(
        (120, 60)
    )
    assert [window["samples_per_second"] for window in rates["windows"]] == pytest.approx([120] * 4)
    assert rates["epochs"][0]["samples"] == 480


@pytest.mark.parametrize(("copies", "samples"), [(1, 320), (2, 640)])
def test_ranks_that_share_a_batch_count_it_once(tmp_path, copies, samples):
    assert merged([write_folder(tmp_path, ranks_with([8] * 4, copies=copies))])["samples"] == samples


def test_missing_ranks_are_named_and_the_counts_are_estimates(tmp_path):
    run = merged([write_folder(tmp_path, ranks_with([9, 8, 4, 9])[1:3])])
    assert (run["rank"], run["ranks"], run["missing_ranks"], run["samples"]) == (1, [1, 2], [0, 3], 960)
    assert {"samples", "global_samples_per_second"} <= set(run["estimated"])
    assert "ranks 0 and 3" in run["notes"][0]


def test_one_ranks_unknown_count_makes_the_jobs_unknown(tmp_path):
    first, second = job(2)
    run = merged([write_folder(tmp_path, [first, second | {"tokens": None, "rank_tokens": None}])])
    assert (run["samples"], run["tokens"], run["throughput"]["global_tokens_per_second"]) == (640, None, None)


def test_ranks_seen_a_window_apart_do_not_bend_the_rate(tmp_path):
    run = merged([write_folder(tmp_path, ranks_with([8] * 3, [40, 30, 50], status="running"))])
    assert [window["samples"] for window in run["throughput"]["windows"]] == [240] * 4
    assert run["throughput"]["global_samples_per_second"] == pytest.approx(240)
    assert (run["samples"], run["findings"]) == (960, [])


def test_folders_from_hosts_merge_with_their_traces_faults_and_errors(tmp_path):
    ranks = job(3)
    trace = {"first_step": 11, "last_step": 12, "phase": "train", "path": "plugins/a.xplane.pb"}
    analysis = {
        "traced_steps": [11, 12],
        "devices": [{"name": "TPU:0", "busy_seconds": 0.2, "collective_seconds": 0.04}],
    }
    ranks[0] |= {"traces": [trace | {"rank": 0}], "status": "terminated"}
    ranks[1] |= {"traces": [trace | {"rank": 1, "analysis": analysis}], "faults": {"logger": "It failed."}}
    ranks[2] |= {"status": "failed", "error": {"type": "ValueError", "step": 41}}
    folders = [write_folder(tmp_path / "b", ranks[1:]), write_folder(tmp_path / "a", ranks[:1])]
    run = merged([*folders, folders[0]])
    assert (run["ranks"], run["samples"], len(run["attempts"])) == ([0, 1, 2], 960, 1)
    assert [trace["url"] for trace in run["traces"]] == [f"{tmp_path}/{host}/plugins/a.xplane.pb" for host in "ab"]
    assert (run["status"], run["error"]["rank"], run["faults"]) == ("failed", 2, {"logger": "On rank 1: It failed."})
    assert [row["collective_seconds"] for row in run["rank_table"]] == [None, 0.02, None]
    row = run["rank_table"][0]
    assert (row["step_seconds"], sum(row["parts"].values()), row["input_seconds"]) == pytest.approx((0.1, 0.1, 0.002))


@pytest.mark.parametrize("evaluating", [0, 2])
@pytest.mark.parametrize(
    ("copies", "status", "samples", "estimated"),
    [(4, "finished", 100, []), (1, "finished", 100, []), (4, "running", 400, ["evaluation"])],
)
def test_an_evaluation_on_one_rank_counts_once_or_is_an_estimate(
    tmp_path, evaluating, copies, status, samples, estimated
):
    ranks = ranks_with([8] * 4, copies=copies, status=status)
    rates = {"samples_per_second": 50.0 * copies, "steady_samples_per_second": 100.0 * copies}
    ranks[evaluating]["evaluation"] = {"samples": 100 * copies, "seconds": 2.0} | rates
    run = merged([write_folder(tmp_path, ranks)])
    rates = {"samples_per_second": samples / 2, "steady_samples_per_second": samples}
    assert run["evaluation"].items() >= ({"samples": samples, "seconds": 2.0} | rates).items()
    assert run["estimated"] == estimated


def test_an_evaluation_is_an_estimate_while_a_rank_is_missing(tmp_path):
    ranks = job(3, evaluation={"samples": 300, "seconds": 2.0})
    assert "evaluation" in merged([write_folder(tmp_path, ranks[:2])])["estimated"]
    run = merged([write_folder(tmp_path, ranks)])
    assert (run["evaluation"]["samples"], run["estimated"]) == (300, [])
