"""Groups a hand-written loop's batches into optimizer steps.

Counting is enough until an epoch ends in the middle of a group. Some loops then step early, some step after the loop,
and some carry the batches over, so from there on we go by what the optimizer does.
"""

import sys
import threading
from typing import Any


class OptimizerSteps:
    """Counts the steps of all of torch's optimizers, while it is asked to."""

    def __init__(self) -> None:
        self.has_seen_any = False
        self._count = 0
        self._hook: Any = None

    def watch(self) -> None:
        optimizers = sys.modules.get("torch.optim.optimizer")
        # torch's list of hooks is not safe to change while another thread steps its optimizer.
        if optimizers and self._hook is None and threading.current_thread() is threading.main_thread():
            self._hook = optimizers.register_optimizer_step_post_hook(self._on_step)

    def stop(self) -> None:
        hook, self._hook = self._hook, None
        if hook is not None:
            hook.remove()

    def take(self) -> int:
        """The steps since the last call."""
        count, self._count = self._count, 0
        return count

    def _on_step(self, *details: object) -> None:
        if not sys.modules["torch"].compiler.is_compiling():
            self._count, self.has_seen_any = self._count + 1, True


class Accumulation:
    """The batches since the last optimizer step."""

    def __init__(self, optimizer: OptimizerSteps) -> None:
        self.size = 1
        self.batches = 0
        self._optimizer = optimizer
        self._may_have_stepped = False  # in the last batch

    def add_batch(self) -> bool:
        """Whether the batch that has just ended was a step's last."""
        self.batches += 1
        self._may_have_stepped = self._optimizer.take() > 0 or not self._optimizer.has_seen_any
        return self.close_if(self.size == 1 or (self.batches >= self.size and self._may_have_stepped))

    def end_epoch(self) -> bool:
        """Whether the epoch's last batches made a short step."""
        return self.close_if(self.batches > 0 and self._may_have_stepped)

    def close_if(self, ends_step: bool) -> bool:
        self.batches = 0 if ends_step else self.batches
        return ends_step
