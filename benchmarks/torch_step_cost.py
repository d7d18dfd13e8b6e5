"""What profiling adds to a step on a device of PyTorch's own: a GPU or TPU if there is one, and otherwise the CPU.

Bare and profiled blocks of steps alternate in one process, and the time between steps is compared.
"""

import contextlib
import io
import statistics
import tempfile
import time
from collections.abc import Iterable

import torch

from xla_callbacks import Profiler

BLOCK, SETTLING_BLOCKS, ROUNDS = 500, 4, 12
IS_ASYNCHRONOUS = torch.accelerator.is_available()
DEVICE = torch.accelerator.current_accelerator() if IS_ASYNCHRONOUS else torch.device("cpu")


def main() -> None:
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8))).to(DEVICE)
    optimizer, batches = torch.optim.SGD(model.parameters(), lr=1e-6), [torch.randn(64, 256, device=DEVICE)] * BLOCK

    def timed(loader: Iterable[torch.Tensor]) -> tuple[float, float]:
        """The seconds of a step, and those between two steps."""
        between, left = 0.0, (began := time.perf_counter())
        for batch in loader:
            between += time.perf_counter() - left
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            left = time.perf_counter()
        between += time.perf_counter() - left
        if IS_ASYNCHRONOUS:
            torch.accelerator.synchronize()
        return (time.perf_counter() - began) / BLOCK, between / BLOCK

    steps, costs = [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stderr(io.StringIO()),
        Profiler(profiling_dir=folder, profiling_runtime="torch", profiling_steps=0) as profiler,
    ):
        timed(profiler.steps(batches * SETTLING_BLOCKS))
        for _ in range(ROUNDS):
            with profiler.paused():
                step, bare = timed(batches)
            steps.append(step)
            costs.append(timed(profiler.steps(batches))[1] - bare)
    step, cost = statistics.median(steps), statistics.median(costs)
    print(f"torch {torch.__version__} on {DEVICE}: a bare step takes {step * 1e3:.2f} ms; {ROUNDS} rounds of {BLOCK}")
    print(f"  we add {cost * 1e6:.0f} µs between steps, {cost / step:.1%} of a step")


if __name__ == "__main__":
    main()
