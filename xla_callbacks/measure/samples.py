"""Counts a batch's samples from what its loader knows, checked against its shapes."""

from xla_callbacks.schema.records import BatchShape, LoaderFacts


class SampleCounter:
    """Follows one loader through its batches."""

    def __init__(self, loader: LoaderFacts) -> None:
        self.loader = loader
        self.position = 0  # batches so far in this epoch
        self.disagreement: tuple[int, int | None] | None = None  # the first: by the loader, and by the shapes
        self._is_batch_major = False

    def count(self, batch: BatchShape) -> int | None:
        loader = self.loader
        self.position += 1
        size = loader.batch_size
        if size is None or batch.counted_by_user:
            return batch.samples
        last = loader.last_batch_size
        expected, other = (last, size) if last and self.position == loader.batches else (size, last)
        if batch.samples == expected:
            self._is_batch_major = True
            return expected
        count = self._reconciled(batch, expected, other)
        if count is None and self.disagreement is None:
            self.disagreement = expected, batch.samples
        return count

    def _reconciled(self, batch: BatchShape, expected: int, other: int | None) -> int | None:
        loader, guess = self.loader, batch.samples
        leading = {*(array.shape[0] for array in batch.arrays if array.shape), *batch.list_lengths}
        second = {array.shape[1] for array in batch.arrays if len(array.shape) > 1}
        time_major = second if len(second) == 1 and not self._is_batch_major else set()
        if expected in leading and (expected > 1 or guess is None or expected in batch.list_lengths):
            return expected
        if loader.batches is not None and expected in time_major:
            return expected
        if other is not None and other in leading and not batch.is_packed:  # a resumed or a padded epoch
            return other
        if found := time_major & {expected, other}:
            return found.pop()
        if loader.last_batch_size is None:  # of a stream, any batch may be the short last one
            return guess if guess is not None and guess < expected else None
        # The collator has made one row of them, or several rows of each, as for preference pairs.
        is_expanded = loader.defines_samples and guess and guess % expected == 0 and (expected > 1 or guess == 2)
        is_certain = loader.batches is not None or expected == other
        return expected if is_certain and (guess is None or is_expanded) else None
