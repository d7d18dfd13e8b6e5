"""Data-parallel training over gloo, in which rank 1 has a slow loader."""

import time

import torch
import torch.distributed as dist

from xla_callbacks import Profiler


def loader():
    for _ in range(30):
        time.sleep(0.05 * dist.get_rank())
        yield torch.ones(4, 4)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
with Profiler(profiling_dir="run", profiling_runtime="torch") as profiler:
    for batch in profiler.steps(loader()):
        model(batch).sum().backward()
dist.destroy_process_group()
