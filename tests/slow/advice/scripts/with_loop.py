import random

import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.core.xla_model as xm  # noqa: F401

from tests.slow.advice.cases import record
from xla_callbacks import Profiler

torch.manual_seed(0)
random.seed(0)
STEPS = 12  # <steps>
device = "xla"  # <device>
model = torch.nn.Linear(8, 8).to(device)  # <model>
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # <optimizer>
loader = [(torch.randn(6, 8), torch.randint(0, 8, (6,))) for _ in range(STEPS)]  # <data>
held_out = [(torch.randn(6, 8), torch.randint(0, 8, (6,))) for _ in range(2)]  # <held_out>
losses, metrics, others = [], [], {}
pass  # <setup>


def loss_of(batch, step):
    inputs, labels = batch[0].to(device), batch[1].to(device)  # <copy>
    x = model(inputs)  # <model_call>
    y = F.cross_entropy(x, labels)  # <forward>
    return (y.float() - 0.5).square().mean()


with Profiler(profiling_dir="run", profiling_steps=0) as profiler:
    steps = profiler.steps(loader)  # <loader>
    for step, batch in enumerate(steps):
        loss = loss_of(batch, step)
        loss.backward()  # <backward>
        optimizer.step()  # <update>
        optimizer.zero_grad()  # <zero>
        losses.append(loss.detach())  # <keep>
        torch_xla.sync()  # <barrier>
    model.eval()
    for batch in profiler.evaluation(held_out):
        with torch.no_grad():
            metrics.append(loss_of(batch, 3))  # <evaluate>
        torch_xla.sync()  # <evaluation_barrier>
pass  # <end>
record(losses, metrics, **others)
