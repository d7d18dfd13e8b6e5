"""The small training runs behind `xla-callbacks doctor --device`, written as a user would write them.

Its arguments are a scenario and a run folder.
"""

import contextlib
import hashlib
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.runtime as xr
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from xla_callbacks import Profiler
from xla_callbacks.machine.device_test import BATCH_SIZE, FACTS, STEPS, TRACED, BareFacts
from xla_callbacks.schema.codec import encoded

ON_TPU = os.environ.get("PJRT_DEVICE", "TPU").upper() != "CPU"
WIDTH = 4096 if ON_TPU else 512


def train(scenario: str, folder: str) -> None:
    torch.manual_seed(0)
    torch_xla.manual_seed(0)
    linear = torch.nn.Linear
    model = torch.nn.Sequential(linear(64, WIDTH), torch.nn.Dropout(0.1), linear(WIDTH, WIDTH), linear(WIDTH, 8))
    optimizer = torch.optim.SGD(model.to("xla").parameters(), lr=0.001)
    loader = MpDeviceLoader([torch.randn(BATCH_SIZE, 64) for _ in range(STEPS)], torch_xla.device())

    def epoch(batches: Iterable[Any]) -> float:
        began = time.perf_counter()
        for batch in batches:
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            if scenario == "faulty":
                loss.item()
                torch.histc(batch)
            loss.backward()
            # XLA's CPU backend has no all-reduce.
            if ON_TPU and scenario == "all_devices":
                xm.reduce_gradients(optimizer)
            optimizer.step()
        xm.wait_device_ops()
        return time.perf_counter() - began

    options: dict[str, Any] = {"profiling_warmup_steps": TRACED[0] - 1, "profiling_steps": len(TRACED)}
    profiler = None if scenario == "bare" else Profiler(profiling_dir=folder, throughput_warmup_steps=STEPS, **options)
    with profiler or contextlib.nullcontext():
        seconds = [epoch(profiler.steps(loader) if profiler else loader) for _ in range(2)][-1]
    if scenario != "all_devices":
        counts = {name: met.counter_value(name) for name in ("UncachedCompile", "CachedCompile", "MarkStep")}
        weights = hashlib.sha1(b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters()))
        facts = BareFacts(STEPS * BATCH_SIZE / seconds, f"{counts}, weights {weights.hexdigest()[:12]}")
        Path(folder, FACTS).write_bytes(encoded(facts))


def _train_on_one_of_all(index: int, folder: str) -> None:
    train("all_devices", folder)


if __name__ == "__main__":
    chosen, run_folder = sys.argv[1:]
    if chosen == "spmd":
        xr.use_spmd()
    if chosen == "all_devices":
        torch_xla.launch(_train_on_one_of_all, args=(run_folder,))
    else:
        train(chosen, run_folder)
