"""A trace that torch_xla really recorded, read by us and by xprof."""

import subprocess
import sys
from collections import Counter

import pytest

from tests.unit.traces.builders import analysed
from xla_callbacks.traces import rankings

profile_data = pytest.importorskip("xprof.profile_data")

# Step 12 runs a second graph for a read, and step 13 compiles for a batch of another size.
RECORD = """
import pathlib, sys, time, torch, torch_xla
import torch_xla.debug.profiler as xp
from torch_xla.core.xla_model import wait_device_ops

span, device = torch_xla._XLAC.profiler.TraceMe, torch_xla.device()
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 8)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def step(number, size=512, read=False):
    with span("train", _r=1, step_num=number):
        with span("data_loading"):
            time.sleep(0.05)
            batch = torch.ones(size, 256).to(device)
        with span("forward"), span("mine", scope=1):
            loss = model(batch).square().mean()
        if read:
            loss.item()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()

for warm_up in range(3):
    step(0, read=warm_up == 2)
wait_device_ops()
session = torch_xla._XLAC.profiler.TslProfilerSessionWrapper()
step(11), step(12, read=True), step(13, size=256)
wait_device_ops()
pathlib.Path(sys.argv[1], "vm_rank-00000.xplane.pb").write_bytes(session.stop())

xp.start_trace(sys.argv[2])
for number in (5, 6):
    with xp.StepTrace("loop", step_num=number):
        model(torch.ones(8, 256).to(device)).sum().backward()
wait_device_ops()
xp.stop_trace()
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    ours, users = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("users")
    subprocess.run([sys.executable, "-c", RECORD, ours, users], check=True, timeout=300)
    return ours, users


def xprof_ops(path):
    """Self seconds and counts by module and op, and the busy seconds, from xprof's reading of the events."""
    seconds, counts, spans = Counter(), Counter(), []
    for plane in profile_data.ProfileData.from_file(str(path)).planes:
        for line in plane.lines:
            ops = [(event, stats) for event in line.events if "hlo_op" in (stats := dict(event.stats))]
            stack = []
            for event, stats in sorted(ops, key=lambda op: (op[0].start_ns, -op[0].duration_ns)):
                key, end = (stats["hlo_module"], stats["hlo_op"]), event.start_ns + event.duration_ns
                while stack and stack[-1][1] < end:
                    stack.pop()
                if stack:
                    seconds[stack[-1][0]] -= event.duration_ns / 1e9
                seconds[key] += event.duration_ns / 1e9
                counts[key] += 1
                stack.append((key, end))
                spans.append((event.start_ns, end))
    busy = reach = 0
    for start, end in sorted(spans):
        busy, reach = busy + max(0, end - max(start, reach)), max(reach, end)
    return dict(seconds), dict(counts), busy / 1e9


def test_op_totals_agree_with_xprof(folders, monkeypatch):
    monkeypatch.setattr(rankings, "OPS", 10_000)
    (path,) = folders[0].glob("*.xplane.pb")
    document = analysed([str(path)])
    seconds, counts, busy = xprof_ops(path)
    ops = {(op["module"], op["name"]): op for op in document["top_ops"]}
    assert len(ops) > 10
    assert {key: op["count"] for key, op in ops.items()} == counts
    assert {key: op["seconds"] for key, op in ops.items()} == pytest.approx(seconds, abs=2e-8)
    assert document["devices"][0]["busy_seconds"] == pytest.approx(busy, rel=1e-4)


def test_steps_hold_what_they_did(folders):
    document = analysed([str(folders[0])])
    (host,), (device,), steps = document["hosts"], document["devices"], document["steps"]
    assert (document["traced_steps"], host["step_attribution"]) == ([11, 12, 13], "launch order")
    assert [len(step["graph_hashes"]) for step in steps] == [step["compiles"] for step in steps] == [0, 0, 1]
    assert [step["from_device"]["count"] for step in steps] == [0, 1, 0]
    assert all(step["parts"]["input"] >= 0.05 and step["classes"]["matrix"] > 0 for step in steps)
    assert sum(device["step_busy_seconds"]) == pytest.approx(host["device_busy_seconds"], rel=0.01)
    assert sum(host["parts"].values()) == pytest.approx(host["seconds"])
    assert {scope["name"]: scope["count"] for scope in document["scopes"]}["mine"] == 3


def test_both_files_of_a_users_own_trace_agree(folders):
    (exported,) = folders[1].rglob("*.trace.json.gz")
    from_xplane, from_json = analysed([str(folders[1])]), analysed([str(exported)])
    assert from_xplane["traced_steps"] == from_json["traced_steps"] == [5, 6]
    (one,), (other,) = from_xplane["devices"], from_json["devices"]
    assert one["categories"] == pytest.approx(other["categories"], abs=1e-7)
