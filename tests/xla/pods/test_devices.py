"""Several devices in one process: a thread for each, as on TPU v2 and v3, or SPMD over all."""

import json
import threading
from pathlib import Path

import pytest

from tests.unit.documents import merged
from tests.xla.faults.training import OPTIONS, STEPS, Model, batches, train
from tests.xla.harness import alarms, fresh, read_summary, runtime_facts, traced_steps

_LOCKSTEP = threading.Barrier(2, timeout=120)
_WAITS = []


def thread(index, folder):
    import time

    def meet():
        time.sleep(0.03)
        _LOCKSTEP.wait()

    run = train(dict.fromkeys(range(STEPS + 1), meet), size=4 + index, profiling_dir=folder, profiling_ranks="all")
    waits = [devices for ident, devices in _WAITS if ident == threading.get_ident()]
    result = {"logged": [metrics for _, metrics in run.logged], "waits": waits[:-1]}  # the last is the test's own
    Path(folder, f"thread-{index}.json").write_text(json.dumps(result))


def launch(folder):
    import torch_xla

    real = torch_xla._XLAC._xla_wait_device_ops

    def wait(devices):
        _WAITS.append((threading.get_ident(), devices))
        real(devices)

    torch_xla._XLAC._xla_wait_device_ops = wait
    torch_xla.launch(thread, (folder,), start_method="fork")


@pytest.fixture(scope="module")
def threads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("threads")
    outcome = fresh(launch, str(folder), env={"CPU_NUM_DEVICES": "2"})
    return folder, outcome, [json.loads((folder / f"thread-{index}.json").read_text()) for index in range(2)]


def test_each_thread_is_a_rank_with_exact_counts(threads):
    folder, _, _ = threads
    run = merged([folder])

    assert (run["topology"]["mode"], run["ranks"], run["topology"]["devices"]) == ("threads", [0, 1], 2)
    assert (read_summary(folder)["samples"], run["samples"]) == (STEPS * 8, STEPS * 9)
    assert "counts" in run["estimated"] and not alarms(run)


def test_one_thread_prints_logs_and_traces(threads):
    folder, outcome, results = threads

    assert outcome.output.count("Full report:") == 1 and not outcome.warnings
    assert [bool(result["logged"]) for result in results] == [True, False]
    (trace,) = merged([folder])["traces"]
    assert (trace["rank"], traced_steps(folder, trace)) == (0, [9, 10, 11])


def test_a_thread_never_waits_for_the_others_device_which_may_be_waiting_for_it(threads):
    first, second = ({tuple(devices) for devices in result["waits"]} for result in threads[2])
    assert first == {("CPU:0",)} and second <= {("CPU:1",)}


def sharded(call_use_spmd, profiled=True, bus=None):
    import numpy
    import torch_xla
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    from xla_callbacks import Profiler
    from xla_callbacks.runtime import chip

    if bus:
        chip.PCI_DEVICES = bus
        torch_xla._XLAC._xla_get_runtime_devices = lambda: [f"TPU:{index}" for index in range(4)]
    logged = []
    with Profiler(**OPTIONS, throughput_flops_per_sample=1e9, log_fn=lambda m, _: logged.append(m)) as profiler:
        if call_use_spmd:
            xr.use_spmd()
        model, mesh = Model(), xs.Mesh(numpy.arange(4), (4,), ("data",))
        sharding = xs.ShardingSpec(mesh, ("data", None))
        loader = MpDeviceLoader(list(batches(size=8)), model.device, input_sharding=sharding)
        for batch in profiler.steps(loader) if profiled else loader:
            model.step(batch)
    return runtime_facts(model.net), profiler.summary(), [each for each in logged if "xla/step_seconds" in each]


@pytest.fixture(scope="module")
def bare_spmd():
    return fresh(sharded, True, profiled=False, env={"CPU_NUM_DEVICES": "4"}).value[0]


@pytest.mark.parametrize("how", ["XLA_USE_SPMD", "use_spmd"])
def test_under_spmd_the_batch_is_already_global(bare_spmd, how):
    env = {"CPU_NUM_DEVICES": "4"} | ({how: "1"} if how == "XLA_USE_SPMD" else {})
    outcome = fresh(sharded, how == "use_spmd", env=env)

    facts, summary, logged = outcome.value
    assert facts == bare_spmd
    topology = {"mode": "spmd", "world_size": 1, "data_parallel_size": 1, "devices": 4, "device_kind": "cpu"}
    assert topology.items() <= summary["topology"].items()
    assert summary["samples"] == 8 * STEPS and "samples" not in summary["estimated"]
    assert summary["time"]["device_busy_seconds"] > 0 and len(summary["traces"]) == 1
    assert not outcome.warnings and not alarms(summary) and len(logged) == STEPS // 4
    for metrics in logged:
        assert metrics["xla/samples_per_second"] * metrics["xla/step_seconds"] == pytest.approx(8)
        assert metrics["xla/samples_per_second_per_device"] * metrics["xla/step_seconds"] == pytest.approx(2)


def test_under_spmd_the_chip_is_named_from_the_bus_for_mfu(tmp_path):
    for slot, ids in enumerate([("0x1ae0", "0x0042", "0x0058"), ("0x1ae0", "0x0027", "0x004f")]):  # a NIC, a TPU v3
        (tmp_path / str(slot)).mkdir()
        for name, value in zip(("vendor", "device", "subsystem_device"), ids, strict=True):
            (tmp_path / str(slot) / name).write_text(f"{value}\n")

    _, summary, logged = fresh(sharded, True, bus=tmp_path, env={"CPU_NUM_DEVICES": "4"}).value

    assert summary["topology"]["device_kind"] == "TPU v3"
    assert logged[-1]["xla/mfu"] == pytest.approx(logged[-1]["xla/samples_per_second"] * 1e9 / (2 * 123e12))
