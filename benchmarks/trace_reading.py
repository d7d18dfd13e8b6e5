"""Our whole analysis of a trace against the xprof tools that give the same answers, and how our cost grows.

    python -m benchmarks.trace_reading [--events N] [--profile]

Two traces of about N events are measured: one that torch_xla records on the CPU backend, and a made-up one in the
shape of a TPU's. Each measurement is a fresh process, and its time leaves out imports. xprof runs its overview page,
hlo_stats, roofline_model, memory_profile and memory_viewer, and may reuse what one tool has cached for the next.
"""

import argparse
import cProfile
import json
import os
import pstats
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.unit.traces.builders import PROTO, Recording
from xla_callbacks.traces.document import analyse_traces
from xla_callbacks.traces.readers.hlo_schema import ALLOCATE, FREE, HLO
from xla_callbacks.traces.readers.xplane_schema import message_classes

SPEED_UP, MEMORY_SHARE, GROWTH = 5.0, 0.25, 1.5  # the last is per event, at ten times the size

# With the fields that XLA itself needs to load a program, which we never read.
WHOLE_HLO = message_classes(
    {
        "Module": [
            "string name 1",
            "string entry_name 2",
            "repeated Computation computations 3",
            "Signature signature 4",
            "int64 id 5",
            "int64 entry_id 6",
        ],
        "Computation": [
            "string name 1",
            "repeated Instruction instructions 2",
            "Signature signature 4",
            "int64 id 5",
            "int64 root_id 6",
        ],
        "Signature": ["repeated Shape parameters 1", "Shape result 2", "repeated string names 3"],
        "Instruction": [
            "string name 1",
            "string opcode 2",
            "Shape shape 3",
            "int64 id 35",
            "repeated int64 operand_ids 36",
        ],
        "Shape": ["int32 type 2", "repeated int64 dimensions 3", "Layout layout 5"],
        "Layout": ["repeated int64 minor_to_major 1"],
    }
)
RECORD = """
import pathlib, sys, torch, torch_xla
from torch_xla.core.xla_model import wait_device_ops
span, device = torch_xla._XLAC.profiler.TraceMe, torch_xla.device()
layers = [part for _ in range(40) for part in (torch.nn.Linear(32, 32), torch.nn.LayerNorm(32), torch.nn.GELU())]
model = torch.nn.Sequential(*layers).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for number in range(1, 14):
    if number == 4:
        wait_device_ops()
        session = torch_xla._XLAC.profiler.TslProfilerSessionWrapper()
    with span("train", _r=1, step_num=number):
        with span("data_loading"):
            batch = torch.ones(8, 32).to(device)
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
wait_device_ops()
pathlib.Path(sys.argv[1]).write_bytes(session.stop())
"""
# The peak comes from /proc, because getrusage's starts from the parent's.
MEASURE = """
import json, pathlib, re, sys, time
{imports}
start = time.perf_counter(), time.process_time()
{work}
seconds, cpu_seconds = time.perf_counter() - start[0], time.process_time() - start[1]
peak = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps([seconds, cpu_seconds, peak / 1024]))
"""
OURS = MEASURE.format(
    imports="from xla_callbacks.traces.document import analyse_traces",
    work="assert analyse_traces(sys.argv[1:]).programs",
)
XPROF = MEASURE.format(
    imports="from xprof.convert.raw_to_tool_data import xspace_to_tool_data, xspace_to_tool_names",
    work="""
for tool in ("overview_page", "hlo_stats", "roofline_model", "memory_profile"):
    assert xspace_to_tool_data(sys.argv[1:], tool, {})[0], tool
xspace_to_tool_names(sys.argv[1:])  # this writes out the programs, which the memory viewer reads
for program in pathlib.Path(sys.argv[1]).parent.glob("*.hlo_proto.pb"):
    options = {"module_name": program.name.removesuffix(".hlo_proto.pb"), "memory_space": "0"}
    assert xspace_to_tool_data(sys.argv[1:], "memory_viewer", options)[0]
""",
)


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    mebibytes: float


def python(code: str, path: Path) -> str:
    environment = {**os.environ, "PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v4-8"}
    done = subprocess.run([sys.executable, "-c", code, path], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout


def measure(code: str, path: Path, repeats: int) -> Cost:
    costs = []
    for _ in range(repeats):
        for cached in set(path.parent.iterdir()) - {path}:
            cached.unlink()
        costs.append(Cost(*json.loads(python(code, path).splitlines()[-1])))
    return min(costs)


def cpu_steps(folder: Path) -> bytes:
    python(RECORD, folder / "recorded")
    return (folder / "recorded").read_bytes()


def tpu_step(folder: Path) -> bytes:
    """One step of 5,000 distinct ops on each of four devices, with a TPU's stats and its program."""
    rng, recording = random.Random(0), Recording("made-up")
    categories = rng.choices(["convolution fusion", "loop fusion", "copy-done", "all-reduce"], [3, 5, 2, 0.2], k=5000)
    for device in (f"/device:TPU:{index}" for index in range(4)):
        recording.stats[device] = {
            "peak_teraflops_per_second": 275.0,
            "peak_hbm_bw_gigabytes_per_second": 1200.0,
            "device_type_string": "TPU v4",
        }
        now = 1.0
        for index, category in enumerate(categories):
            length = rng.uniform(0.001, 0.03)
            stats = {
                "long_name": f"%fusion.{index} = bf16[512,1024]{{1,0}} fusion(bf16[512,4096]{{1,0}} %p.{index})",
                "tf_op": f"jit(step)/layer_{index // 100}/block_{index % 7}/dot_general:",
                "flops": 10**8,
                "bytes_accessed": 5 * 2**20,
                "program_id": 1,
                "symbol_id": index + 1,
                "device_offset_ps": round(now * 1e9),
                "device_duration_ps": round(length * 1e9),
            }
            recording.op(f"fusion.{index}", category, now, now + length, device, **stats)
            now += length + 1e-5
        recording.add(device, "XLA Modules", "step(1)", 1, now)
    recording.programs["step(1)"] = chain_of_ops(len(categories))
    return recording.step(1, 0, now).host("ScheduleSyncTensorsGraph", 0.5, 0.6).xplane()


def chain_of_ops(count: int) -> bytes:
    """Each op negates the result of the last, and a buffer lives for 100 ops."""
    shape, size = {"type": 16, "dimensions": [512, 1024], "layout": {"minor_to_major": [1, 0]}}, 2**20
    keys = range(1, count + 1)
    instructions = [
        {
            "id": key,
            "name": f"fusion.{key - 1}",
            "opcode": "negate",
            "shape": shape,
            "operand_ids": [key - 1 or count + 1],
        }
        for key in keys
    ]
    instructions.insert(0, {"id": count + 1, "name": "p", "opcode": "parameter", "shape": shape})
    signature = {"parameters": [shape], "result": shape, "names": ["p"]}
    entry = {"name": "main", "id": 1, "root_id": count, "instructions": instructions, "signature": signature}
    module = WHOLE_HLO["Module"](
        name="step", entry_name="main", entry_id=1, id=1, computations=[entry], signature=signature
    )
    events = [event for key in keys for event in ((ALLOCATE, key), (FREE, key - 100)) if event[1] > 0]
    assignment = HLO["Assignment"](
        buffers=[{"id": key, "size": size, "defined_at": {"instruction_id": key}} for key in keys],
        allocations=[{"size": 101 * size, "assigned": [{"buffer_id": key} for key in keys]}],
        heaps=[{"events": [{"kind": kind, "buffer_id": key} for kind, key in events]}],
    )
    return HLO["Program"](
        module=module.SerializeToString(), assignment=assignment.SerializeToString()
    ).SerializeToString()


def repeat(steps: bytes, events: int, path: Path) -> int:
    """Write `steps` again and again, later each time, until there are about `events` events. Returns how many."""
    space = PROTO["Space"].FromString(steps)
    lines = [(plane, line) for plane in space.planes for line in plane.lines]
    count = sum(len(line.events) for _, line in lines)
    period = max(event.offset + event.duration for _, line in lines for event in line.events) + 10**6
    copies = max(round(events / count), 1)
    for plane, line in lines:
        growth = {"step_num": 1000, "device_offset_ps": period, "_p": 2**40, "_c": 2**40}
        shifts = {entry.key: growth[entry.value.name] for entry in plane.names if entry.value.name in growth}
        later = PROTO["Line"](events=line.events)
        originals = list(later.events)
        moving = [(stat, shifts[stat.id]) for event in originals for stat in event.stats if stat.id in shifts]
        for _ in range(copies - 1):
            for event in originals:
                event.offset += period
            for stat, shift in moving:
                stat.signed += shift
            line.MergeFrom(later)
    path.parent.mkdir()
    path.write_bytes(space.SerializeToString())
    return count * copies


def compare(name: str, make: Callable[[Path], bytes], arguments: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as temporary:
        steps = make(Path(temporary))
        usual, large = (Path(temporary, size, "host.xplane.pb") for size in ("usual", "large"))
        events = repeat(steps, arguments.events, usual)
        ours, xprof = (measure(code, usual, arguments.repeats) for code in (OURS, XPROF))
        print(f"{name}: {events:,} events, {usual.stat().st_size / 2**20:.0f} MiB")
        for who, cost in (("xla-callbacks", ours), ("xprof", xprof)):
            print(f"  {who:14}{cost.seconds:6.2f} s ({cost.cpu_seconds:.2f} s of CPU) {cost.mebibytes:6.0f} MiB")
        speed_up, share = xprof.seconds / ours.seconds, ours.mebibytes / xprof.mebibytes
        print(f"  {speed_up:.1f} times as fast, in {share:.0%} of the memory", flush=True)
        if arguments.profile:
            with cProfile.Profile() as profile:
                analyse_traces([str(usual)])
            pstats.Stats(profile).sort_stats("cumulative").print_stats("xla_callbacks", 30)
        scale = repeat(steps, arguments.scale * arguments.events, large) / events
        grown = measure(OURS, large, 1)
        growth = [after / before for before, after in zip(ours, grown, strict=True)]
        print(f"  {scale:.1f} times the events: {growth[0]:.1f} times the time, {growth[2]:.1f} times the memory")
        return speed_up >= SPEED_UP and share <= MEMORY_SHARE and max(growth) <= GROWTH * scale


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--scale", type=int, default=10, help="how much larger the second trace is")
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run counts")
    parser.add_argument("--profile", action="store_true", help="also print where our time goes")
    arguments = parser.parse_args()
    met = [compare(*case, arguments) for case in (("CPU, recorded", cpu_steps), ("TPU, made up", tpu_step))]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
