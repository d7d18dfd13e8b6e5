"""What our callback adds to a step under each trainer, beside Lightning's ThroughputMonitor, the peer.

Under Lightning we should cost less than the peer, and under Hugging Face at most 1.5 times as much.

Short trainings with each callback and with none take turns in one process. Start-up is not timed. A machine's speed
drifts by more than a callback costs, so we take the time between steps, where callbacks do their work: from the end of
the optimizer's step, with its barrier, to the next forward pass.
"""

import contextlib
import io
import logging
import random
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks import common

import lightning.pytorch as pl
import torch
import torch_xla
import transformers
from torch_xla._internal import tpu

from xla_callbacks.integrations import huggingface, lightning

START_UP, STEPS, ROUNDS = 250, 600, 10


class Module(pl.LightningModule):
    flops_per_batch = 1

    def __init__(self) -> None:
        super().__init__()
        self.network = common.network(32, 6)
        self.begins: list[float] = []
        self.ends: list[float] = []
        self.in_threads: list[float] = []

    def training_step(self, batch: common.Batch) -> torch.Tensor:
        if len(self.begins) in (START_UP, START_UP + STEPS):
            self.in_threads.append(common.our_threads_seconds())
        self.begins.append(time.perf_counter())
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.ends.append(time.perf_counter())

    def forward(self, features: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.training_step((features, labels))}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.001)


def under_lightning(module: Module, callbacks: list[Any], folder: str) -> None:
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    logger = pl.loggers.TensorBoardLogger(folder)
    trainer = pl.Trainer(accelerator="tpu", devices=1, max_epochs=1, logger=logger, callbacks=callbacks, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader([common.batch_of(32)] * (START_UP + STEPS + 1), batch_size=None))


def under_huggingface(module: Module, callbacks: list[Any], folder: str) -> None:
    quiet = {"disable_tqdm": True, "save_strategy": "no", "remove_unused_columns": False}
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        optim="sgd",
        logging_steps=50,
        report_to="tensorboard",
        **quiet,
    )
    batch = dict(zip(("features", "labels"), common.batch_of(32), strict=True))
    data = [batch] * (START_UP + STEPS + 1)

    class Launch(transformers.TrainerCallback):
        def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
            torch_xla.sync()  # or the graph would be launched between the steps
            module.ends.append(time.perf_counter())

    callbacks = [Launch(), *callbacks]
    trainer = transformers.Trainer(module, arguments, lambda rows: rows[0], train_dataset=data, callbacks=callbacks)
    trainer.train()


class Timing(NamedTuple):
    inside: float  # seconds, in a usual step
    # As shares of that, since a machine's speed drifts.
    usual_gap: float
    mean_gap: float  # with the ends of windows, and our threads


def timed(train: Callable[..., None], callbacks: list[Any]) -> Timing:
    module = Module()
    output = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        train(module, callbacks, folder)
    steps = range(START_UP, START_UP + STEPS)
    insides = [module.ends[step] - module.begins[step] for step in steps]
    gaps = [module.begins[step + 1] - module.ends[step] for step in steps]
    inside, in_threads = statistics.median(insides), module.in_threads[1] - module.in_threads[0]
    usual_gap = statistics.median(gap / inside for gap, inside in zip(gaps, insides, strict=True))
    return Timing(inside, usual_gap, (sum(gaps) + in_threads) / sum(insides))


def compare(name: str, train: Callable[..., None], makers: dict[str, Callable[[], Any]]) -> dict[str, float]:
    times: dict[str, list[Timing]] = {who: [] for who in ("", *makers)}
    order = random.Random(0)
    for _ in range(ROUNDS):
        for who in order.sample(list(times), len(times)):
            times[who].append(timed(train, [makers[who]()] if who else []))
    inside, costs = statistics.median(each.inside for each in times[""]), {}
    whole = inside * (1 + statistics.median(each.mean_gap for each in times[""]))
    print(f"{name}: a bare step takes {whole * 1e3:.2f} ms; {ROUNDS} rounds of {STEPS} steps")
    for who in makers:
        pairs = list(zip(times[who], times[""], strict=True))
        for words, gap in (("to a usual step", "usual_gap"), ("all in", "mean_gap")):
            cost, margin = common.median_and_margin([(getattr(a, gap) - getattr(b, gap)) * inside for a, b in pairs])
            print(f"  {who:18} adds {cost * 1e6:4.0f} ± {margin * 1e6:2.0f} µs {words}: {cost / whole:.1%}", flush=True)
        costs[who] = cost
    return costs


def main() -> int:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if not tpu.num_available_devices():
        tpu.num_available_devices = lambda: 1
    makers = {
        "XLAProfiler": lambda: lightning.XLAProfiler(profiling_steps=0),
        "ThroughputMonitor": lambda: pl.callbacks.ThroughputMonitor(lambda batch: len(batch[0])),
    }
    ours, peer = compare("Lightning", under_lightning, makers).values()
    makers = {"XLAProfiler": lambda: huggingface.XLAProfiler(profiling_steps=0)}
    (also_ours,) = compare("Hugging Face", under_huggingface, makers).values()
    return ours >= peer or also_ours > 1.5 * peer


if __name__ == "__main__":
    sys.exit(main())
