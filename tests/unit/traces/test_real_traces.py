"""Recordings from real accelerators, which are not part of the repository."""

import os
from pathlib import Path

import pytest

from tests.unit.traces.builders import analysed

FOLDER = Path(os.environ.get("REAL_TRACES", ""))
pytestmark = pytest.mark.skipif("REAL_TRACES" not in os.environ, reason="REAL_TRACES does not name their folder")


def close(expected):
    return pytest.approx(expected, rel=0.002, abs=5e-8)


def real(name):
    document = analysed([str(FOLDER / name)])
    return document, [device["busy_seconds"] for device in document["devices"]]


def test_four_tpus_that_wait_for_offloaded_tensors():
    document, busy = real("tpu_v6e_4chip.xplane.pb")
    categories = {category["name"]: round(category["seconds"], 4) for category in document["categories"][:4]}
    assert busy == close([78.7849, 78.7895, 78.7820, 78.7663])
    assert categories == close(
        {"copy-done": 304.0332, "loop fusion": 9.6199, "all-reduce": 1.4603, "broadcast": 0.0044}
    )
    assert document["verdict"].startswith("Transfer-bound")


def test_an_inference_step_on_two_tpus():
    document, busy = real("tpu_llm_allreduce.trace.json.gz")
    first = document["devices"][0]
    expected = {"convolution fusion": 0.042309, "custom-call": 0.017013, "all-reduce": 0.003434}
    assert busy == close([0.0672094, 0.0672069])
    assert {name: first["categories"][name] for name in expected} == close(expected)
    assert first["collective_seconds"] == close(0.0034383)
    assert document["verdict"].startswith("Compute-bound") and not document["findings"]


def test_eight_gpus_that_are_mostly_idle():
    document, busy = real("gpu_8dev_conv.xplane.pb")
    assert [busy[0], busy[1], busy[7]] == close([0.0039960, 0.0033458, 0.0035022])
    assert document["verdict"].startswith("Host-bound")
