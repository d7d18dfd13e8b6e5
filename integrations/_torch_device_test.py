"""The small training runs behind `xla-callbacks doctor --device` on a device of PyTorch's own.

Its arguments are a scenario and a run folder.
"""

import contextlib
import hashlib
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from xla_callbacks import Profiler
from xla_callbacks.machine.device_test import BATCH_SIZE, FACTS, STEPS, TRACED, BareFacts
from xla_callbacks.schema.codec import encoded

HAS_ACCELERATOR = torch.accelerator.is_available()
DEVICE = torch.accelerator.current_accelerator() if HAS_ACCELERATOR else torch.device("cpu")
WIDTH, DEPTH = (4096, 24) if HAS_ACCELERATOR else (512, 1)


def scaled(x: Any, name: str) -> Any:
    return x * len(name)


def train(scenario: str, folder: str) -> None:
    torch.manual_seed(0)
    linear, middle = torch.nn.Linear, torch.nn.Linear(WIDTH, WIDTH)
    layers = [layer for _ in range(DEPTH) for layer in (middle, torch.nn.Tanh())]
    model = torch.nn.Sequential(linear(64, WIDTH), torch.nn.Dropout(0.1), *layers, linear(WIDTH, 8)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    loader = [torch.randn(BATCH_SIZE, 64).to(DEVICE) for _ in range(STEPS)]
    compiled = torch.compile(scaled, backend=None if DEVICE.type == "tpu" else "eager")

    def epoch(batches: Iterable[Any]) -> float:
        began = time.perf_counter()
        for step, batch in enumerate(batches):
            optimizer.zero_grad()
            loss = model(compiled(batch, f"{step:02}") if scenario == "faulty" else batch).square().mean()
            loss.backward()
            optimizer.step()
            if scenario == "faulty":
                loss.item()
        if HAS_ACCELERATOR:
            torch.accelerator.synchronize()
        return time.perf_counter() - began

    options: dict[str, Any] = {"profiling_warmup_steps": TRACED[0] - 1, "profiling_steps": len(TRACED)}
    options |= {"profiling_runtime": "torch", "throughput_warmup_steps": STEPS}
    profiler = None if scenario == "bare" else Profiler(profiling_dir=folder, **options)
    with profiler or contextlib.nullcontext():
        seconds = [epoch(profiler.steps(loader) if profiler else loader) for _ in range(2)][-1]
    weights = hashlib.sha1(b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters()))
    facts = BareFacts(STEPS * BATCH_SIZE / seconds, f"weights {weights.hexdigest()[:12]}")
    Path(folder, FACTS).write_bytes(encoded(facts))


if __name__ == "__main__":
    train(*sys.argv[1:])
