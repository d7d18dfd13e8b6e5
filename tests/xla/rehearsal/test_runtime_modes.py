"""The ways of running that only TPU users take, on the CPU backend: SPMD, eager mode, a warm cache, device loaders."""

import sys
import time

import pytest

from tests.xla.faults.training import BATCH, Model, batches
from tests.xla.harness import alarms, fresh

FOUR_DEVICES = {"CPU_NUM_DEVICES": "4"}
SPMD = FOUR_DEVICES | {"XLA_USE_SPMD": "1"}


def summary_of(step, loader, **options):
    from xla_callbacks import Profiler

    with Profiler(profiling_dir="run", profiling_steps=0, **options) as profiler:
        for batch in profiler.steps(loader):
            step(batch)
    return profiler.summary()


def of_lengths(lengths):
    import torch

    return [{"frames": torch.ones(BATCH, length, 8)} for length in lengths]


def under_spmd():
    return summary_of(Model().step, batches(6))


@pytest.mark.parametrize("variable", ["XLA_USE_SPMD", "XLA_AUTO_SPMD"])
def test_spmd_is_recognised_although_its_runtime_starts_in_the_first_step(variable):
    summary = fresh(under_spmd, env=FOUR_DEVICES | {variable: "1"}).value
    assert (summary["topology"]["mode"], summary["topology"]["devices"], summary["faults"]) == ("spmd", 4, {})
    assert summary["counts"]["executions"] == 6 and summary["time"]["device_busy_seconds"] > 0


def reading_a_sharded_tensor():
    import torch_xla
    import torch_xla.distributed.spmd as xs

    mesh = xs.Mesh(list(range(4)), (4,), ("data",))

    def step(batch):
        doubled = 2 * xs.mark_sharding(batch.to("xla"), mesh, ("data", None)).global_tensor
        torch_xla.sync()
        doubled.cpu()

    return summary_of(step, batches(20)), sys._getframe().f_lineno - 2


def test_the_gather_of_a_sharded_read_is_put_down_to_that_read():
    summary, line = fresh(reading_a_sharded_tensor, env=SPMD).value
    (finding,) = alarms(summary)
    assert "sharded" in finding["message"] and finding["sites"][0]["line"] == line
    assert summary["compile_causes"][0]["cause"] == "read"


def in_eager_mode():
    import torch_xla

    torch_xla.experimental.eager_mode(True)
    weight = Model().net[0].weight.detach()
    compiled = torch_xla.compile(lambda frames: (frames @ weight).sum())
    runs = (of_lengths([4] * 24), of_lengths(range(5, 29)))
    return [alarms(summary_of(lambda batch: compiled(batch["frames"].to("xla")), loader)) for loader in runs]


def test_compiles_are_seen_in_eager_mode():
    steady, (varying,) = fresh(in_eager_mode).value
    assert steady == [] and "frames changes in dimension 1" in varying["message"]


def with_a_warm_cache():
    """The CPU backend cannot load a cached graph, so its compiles get the names that loads have on a TPU."""
    import torch_xla

    native, model = torch_xla._XLAC, Model()
    counter, metric = native._xla_counter_value, native._xla_metric_data
    counters = {
        "UncachedCompile": lambda: None,
        "PersistentCacheHit": lambda: counter("UncachedCompile"),
        "CachedCompile": lambda: (counter("CachedCompile") or 0) + (counter("UncachedCompile") or 0),
    }
    native._xla_counter_value = lambda name: counters[name]() if name in counters else counter(name)
    native._xla_metric_data = lambda name: metric(
        {"PersistentCacheLoad": "CompileTime", "CompileTime": ""}.get(name, name)
    )
    return summary_of(lambda batch: model.step(batch["frames"]), of_lengths(range(5, 19)))


def test_loads_from_the_persistent_cache_count_as_new_graphs():
    summary = fresh(with_a_warm_cache).value
    (finding,) = alarms(summary)
    assert summary["counts"]["compiles"] == 14
    assert "loaded a new graph from the persistent cache" in finding["message"] and "frames" in finding["message"]


def behind_a_parallel_loader():
    import torch
    import torch_xla
    from torch_xla.distributed.parallel_loader import ParallelLoader

    model, device, image = Model(), torch_xla.device(), torch.ones(2**19, BATCH).t()  # not contiguous, so slow to copy
    rows = torch.utils.data.DataLoader([(batch, image) for batch in batches(16)], batch_size=None, num_workers=0)
    loader = ParallelLoader(rows, [device], device_prefetch_size=2).per_device_loader(device)
    summary = summary_of(lambda batch: (model.net(batch[0]).sum().backward(), model.update(), time.sleep(0.05)), loader)
    return summary, torch_xla._XLAC._xla_metric_data("TensorToData")[1] * 1e-9


def test_a_loader_thread_is_seen_through_and_its_copies_are_not_the_steps():
    summary, copy_seconds = fresh(behind_a_parallel_loader).value
    assert (summary["steps"], summary["settings"]["device_loader"], summary["settings"]["num_workers"]) == (16, True, 0)
    assert summary["steady_time"]["parts"]["transfer"] < copy_seconds / 4
