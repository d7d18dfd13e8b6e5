"""Hand-written loops on XLA, with the persistent cache and an earlier run."""

import pytest

from tests.xla.harness import fresh


def loop(folder, repair, *, accelerate=False, uses_mask=True, count=26, forward=None):
    import torch
    import torch_xla
    import torch_xla.debug.metrics as met
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    import xla_callbacks
    from tests.xla.repair import jobs

    options = {"xla_repair": repair, "profiling_dir": folder, "profiling_steps": 0}
    model, device, losses = jobs.Pooled(uses_mask=uses_mask), torch_xla.device(), []
    if forward:
        type(model).by_name, type(model).forward = type(model).forward, forward
    loader = torch.utils.data.DataLoader(jobs.rows(count, "row"), 2, collate_fn=jobs.collate)
    if accelerate:
        from accelerate import Accelerator

        from xla_callbacks.integrations.accelerate import XLAProfiler

        profiler = XLAProfiler(accelerator := Accelerator(), **options)
        accelerator.wait_for_everyone()  # it compiles
        model, loader = accelerator.prepare(model, loader)
    else:
        profiler, loader = xla_callbacks.Profiler(**options), MpDeviceLoader(loader, device)
        model.to(device)
    with profiler:
        for batch in profiler.steps(loader):
            logits = model(batch["input_ids"], batch["attention_mask"])
            losses.append(torch.nn.functional.cross_entropy(logits, batch["labels"]).detach())
    compiles = met.counter_value("UncachedCompile") or 0
    return [loss.item() for loss in losses], compiles, profiler.summary(), next(iter(loader))["input_ids"].shape


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    return folder, *fresh(loop, folder, False).value


def test_accelerate_gets_few_shapes_and_a_cache_though_a_barrier_came_first(bare, tmp_path):
    _, bare_losses, bare_compiles, _, bare_shape = bare
    outcome = fresh(loop, tmp_path, True, accelerate=True)
    losses, _, summary, shape_afterwards = outcome.value
    assert outcome.warnings == []
    assert losses == pytest.approx(bare_losses, abs=1e-5)
    assert shape_afterwards == bare_shape
    assert summary["repairs"]["cache"] == str(folder := tmp_path / "compile_cache" / "rank-00000")
    # The CPU backend cannot read a graph back, so only the writing can be tested.
    assert 0 < len(list(folder.iterdir())) == summary["counts"]["compiles"] <= bare_compiles / 3


def test_an_earlier_run_gives_the_lengths_and_the_users_cache_is_kept(bare, tmp_path):
    folder, bare_losses, _, bare_summary, _ = bare
    assert bare_summary["repairs"] is None
    assert "static_shapes(collate_fn, lengths=[" in bare_summary["findings"][0]["fix"]
    losses, _, summary, _ = fresh(loop, folder, True, env={"XLA_PERSISTENT_CACHE_PATH": str(tmp_path)}).value
    repairs, longest = summary["repairs"], max(map(int, bare_summary["batch_lengths"]["inputs"]))
    assert losses == pytest.approx(bare_losses, abs=1e-5)
    assert repairs["phases"][0]["lengths"] == repairs["plan"]["inputs"] == [-(-longest // 8) * 8]
    assert repairs["cache"] is None and list(tmp_path.iterdir())


def with_other_names(model, ids, mask):
    return model.by_name(ids, mask)


def with_no_names(model, *fields):
    return model.by_name(*fields)


def test_a_model_that_cannot_be_tried_is_owned_up_to(tmp_path):
    outcome = fresh(loop, tmp_path, True, count=4, forward=with_no_names)
    assert ["takes your word" in warning for warning in outcome.warnings] == [True]


@pytest.mark.parametrize("forward", [None, with_other_names])
def test_a_model_that_ignores_its_mask_is_left_alone(tmp_path, forward):
    outcome = fresh(loop, tmp_path, True, uses_mask=False, count=4, forward=forward)
    assert ["padding input_ids changed the output" in warning for warning in outcome.warnings] == [True]
    assert outcome.value[2]["repairs"]["phases"][0]["padded_batches"] == 0
