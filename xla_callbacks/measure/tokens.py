"""The share of padding from a sample of batches, a decoder's tokens from shapes, and the rates that follow."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from xla_callbacks.measure.lengths import BatchLengths, Rows
from xla_callbacks.schema.records import Array
from xla_callbacks.schema.run import Summary

_MOST_KEPT_BATCHES, _MOST_KEPT_ROWS = 256, 8192


class TokenSums(Struct, frozen=True):
    """Each sampled batch counts for all those that it stands for."""

    real: float = 0.0
    padded: float = 0.0
    batches: float = 0.0

    @property
    def padding_fraction(self) -> float | None:
        return max(0.0, 1 - self.real / self.padded) if self.padded else None

    def plus(self, fields: Sequence[Rows], weight: float) -> "TokenSums":
        real = sum(sum(rows.lengths) for rows in fields)
        padded = sum(rows.width * len(rows.lengths) for rows in fields)
        return TokenSums(self.real + weight * real, self.padded + weight * padded, self.batches + weight)

    def padded_to(self, tokens_per_batch: float) -> "TokenSums":
        """For batches that got more padding after they were seen."""
        return replace(self, padded=max(self.padded, tokens_per_batch * self.batches) if self.padded else 0.0)


class LengthSample(Struct, frozen=True):
    """What the sampled training batches held."""

    batches: int = 0
    inputs: TokenSums = TokenSums()
    decoder: TokenSums = TokenSums()
    shows_a_decoder: bool = False
    longest: int = 0
    latest: tuple[Rows, ...] = ()  # to try other ways of batching on

    def plus(self, batch: BatchLengths, weight: float) -> "LengthSample":
        latest = (*self.latest, *batch.inputs)
        rows = len(latest[-1].lengths) if latest else 1
        return LengthSample(
            self.batches + 1,
            self.inputs.plus(batch.inputs, weight),
            self.decoder.plus([batch.decoder] if batch.decoder else [], weight),
            self.shows_a_decoder or batch.has_own_width,
            max([self.longest, *(max(each.lengths) for each in batch.inputs)]),
            latest[-max(8, min(_MOST_KEPT_BATCHES, _MOST_KEPT_ROWS // rows)) :],
        )


def decoder_tokens(shapes: Mapping[tuple[Array, ...], int], *, labels_feed_a_decoder: bool) -> int | None:
    """Padding included. `shapes` has how often each came. None unless every batch has some."""
    names = ("decoder_input_ids", "labels") if labels_feed_a_decoder else ("decoder_input_ids",)
    count = 0
    for arrays, batches in shapes.items():
        by_name = {array.path.rpartition(".")[2]: array.shape for array in arrays if len(array.shape) > 1}
        if (shape := next((by_name[name] for name in names if name in by_name), None)) is None:
            return None
        count += batches * math.prod(shape)
    return count or None


def with_real_tokens(run: Summary) -> Summary:
    """`run` with the counts and rates that its `padding_fraction` leaves."""

    def real(padded: float | None) -> float | None:
        return None if padded is None or run.padding_fraction is None else padded * (1 - run.padding_fraction)

    rates, tokens = run.throughput, real(run.tokens)
    rates = replace(
        rates,
        global_real_tokens_per_second=real(rates.global_tokens_per_second),
        steady_real_tokens_per_second=real(rates.steady_tokens_per_second),
    )
    return replace(run, real_tokens=None if tokens is None else round(tokens), throughput=rates)
