"""Looks at a sample of the training batches while they are on the host, to count their padding.

Most trainers show us a batch only once it is on the device, where looking at it would be a read. So we listen further
up, at the loader. That may be in a loader's own thread, and before the run has begun.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from xla_callbacks.base.faults import ignoring_our_errors
from xla_callbacks.base.patches import Patches
from xla_callbacks.measure.lengths import BatchLengths, batch_lengths
from xla_callbacks.runtime import xla_loader

Method = Callable[..., Any]

# A burst is as long as a cycle of a sampler that groups by length, so that it sees long and short batches alike.
_FIRST_BURST, _BURST, _LONGEST_GAP = 100, 50, 2000
_MOST_MISSES = 3


class HostBatches:
    """Takes bursts of batches, ever further apart, and gives up on batches that do not tell their padding."""

    def __init__(self) -> None:
        self.found: deque[tuple[BatchLengths, float]] = deque()  # each with the batches that it stands for
        self.wanted = _FIRST_BURST
        self.is_listening = False  # at a loader
        self._weight, self._covered, self._misses = 1.0, _FIRST_BURST, 0
        self._of_loaders, self._of_passes = Patches(), deque[Patches](maxlen=8)

    @property
    def has_given_up(self) -> bool:
        return self._misses >= _MOST_MISSES

    def look(self, batch: object) -> None:
        if self.wanted <= 0:
            return
        self.wanted -= 1
        self._misses += 1
        with ignoring_our_errors():  # a batch can be anything
            if lengths := batch_lengths(batch):
                self.found.append((lengths, self._weight))
                self._misses = 0
        if self.has_given_up:
            self.wanted = 0

    def plan(self, batches: int) -> None:
        """`batches` have been trained on so far."""
        if self.has_given_up:
            self.release()
        elif self.wanted <= 0 and batches >= self._covered + min(self._covered // 4, _LONGEST_GAP):
            self._weight = 1 + (batches - self._covered) / _BURST
            self._covered, self.wanted = batches + _BURST, _BURST

    def iterate(self, loader: Any) -> Iterator[Any]:
        """`iter(loader)`, for a hand-written loop. Where that gets its batches on the host, it needs no listener."""
        source = None
        with ignoring_our_errors():
            source = None if self.has_given_up else xla_loader.source_of(loader)
            if running := xla_loader.running_loader(loader):
                self._listen_to_pass(running, xla_loader.TAKES_HOST_BATCHES, self._next_batches)
            elif "base_dataloader" in getattr(loader, "__dict__", ()):
                self.listen_to(loader)
        if source is None:
            return iter(loader)
        self.is_listening = True
        return xla_loader.iterate_with_source(loader, lambda source: _Overheard(source, self.look))

    def listen_to(self, loader: Any) -> None:
        """To the passes that begin from now on, of the DataLoader behind a device loader or Accelerate's."""
        with ignoring_our_errors():
            source = xla_loader.source_of(loader)
            loader = loader if source is None else source
            loader = vars(loader).get("base_dataloader", loader)
            if xla_loader.is_a(loader, "DataLoader") and not self.has_given_up and not self._of_loaders.has(loader):
                self.is_listening = self._of_loaders.wrap(loader, "_get_iterator", self._new_pass) or self.is_listening
                if (kept := vars(loader).get("_iterator")) is not None:  # with persistent workers
                    self._listen_to_pass(kept, "_next_data", self._next_batch)

    def listen_to_argument(self, owner: Any, name: str, when: Callable[[], bool]) -> None:
        """To each loader that a method is given, for a trainer that starts its loader before it tells us of it."""

        def around(method: Method, loader: Any, /, *args: Any, **kwargs: Any) -> Any:
            if when():
                self.listen_to(loader)
            return method(loader, *args, **kwargs)

        self._of_loaders.wrap(owner, name, around)

    def release(self) -> None:
        """Leave the user's objects as they were."""
        self.wanted = 0
        for patches in (self._of_loaders, *self._of_passes):
            patches.undo()

    def _listen_to_pass(self, batches: Any, name: str, around: Method) -> None:
        if not self.has_given_up:
            self._of_passes.append(patches := Patches())
            self.is_listening = patches.wrap(batches, name, around) or self.is_listening

    def _new_pass(self, get_iterator: Method) -> Any:
        batches = get_iterator()
        with ignoring_our_errors():
            self._listen_to_pass(batches, "_next_data", self._next_batch)
        return batches

    def _next_batch(self, next_data: Method) -> Any:
        self.look(batch := next_data())
        return batch

    def _next_batches(self, take: Method, /, *args: Any) -> Any:
        batches = take(*args)
        for batch in batches:
            self.look(batch)
        return batches


class _Overheard:
    """A source of batches, each of which `look` sees on its way."""

    def __init__(self, source: Any, look: Callable[[object], None]) -> None:
        self._source, self._look = source, look

    def __iter__(self) -> Iterator[Any]:
        return map(self._passed_on, self._source)

    def __len__(self) -> int:
        return len(self._source)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_source"), name)

    def _passed_on(self, batch: Any) -> Any:
        self._look(batch)
        return batch
