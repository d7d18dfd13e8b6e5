"""Keeps a session's accounts of tokens and bytes. It works at reviews, once, or on a sample of batches."""

import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from xla_callbacks.base.faults import Faults
from xla_callbacks.diagnosis.steps import replication
from xla_callbacks.diagnosis.steps.compile_causes import START_UP_STEPS
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.diagnosis.steps.projection import projection
from xla_callbacks.measure.ledger import Ledger
from xla_callbacks.measure.tokens import LengthSample, decoder_tokens, with_real_tokens
from xla_callbacks.probes.resident import ModelState, batch_tensors
from xla_callbacks.schema.account import Projection
from xla_callbacks.schema.memory import HeldTensor
from xla_callbacks.schema.names import FigureName, Phase
from xla_callbacks.schema.records import BatchShape
from xla_callbacks.schema.run import Summary
from xla_callbacks.session.context import Context
from xla_callbacks.session.host_batches import HostBatches
from xla_callbacks.session.recorder import Recorder

_PADDING, _RESIDENT, _PROJECTING = "counting padding", "counting resident memory", "projecting the run"
_LARGEST_TENSORS = 10
_WIDEST_ELEMENT_BYTES = 8


class Accountant:
    """`training` is that phase's evidence, whose accounts it fills for the rules.

    `on_search` gets the models that had to be searched for, with the first batch.
    """

    def __init__(
        self,
        context: Context,
        training: Evidence,
        recorder: Recorder,
        faults: Faults,
        on_search: Callable[[Sequence[object], object], None],
    ) -> None:
        self.accounts = training.setup.accounts
        self.accounts.planned_steps = context.planned_steps
        self._sample, self._repair = LengthSample(), context.repair
        self.projection: Projection | None = None
        self._training, self._recorder, self._faults = training, recorder, faults
        self._host_batches, self._on_search = HostBatches(), on_search
        self._model = ModelState()
        with faults.guard(_RESIDENT):
            self._model = ModelState(context.models, context.optimizers)
        self._has_shown_models = self._model.is_known
        if not self._model.is_known:  # now, so that the search is no part of the first step
            with faults.guard(_RESIDENT):
                self._model = ModelState.found()
        self._has_ended = self._trains = self._has_decoder = self._has_counted_bytes = False
        self._decoder_tokens: tuple[int, int] | None = None  # and the steps that they cover
        self._read_shape, recorder.read_shape = recorder.read_shape, self._look_and_read

    def use(self, host_batches: HostBatches) -> None:
        """The front end's, which may have listened to a loader before the run began."""
        self._host_batches = host_batches

    def review(self, ledger: Ledger, latest: BatchShape, *, is_last: bool) -> None:
        if is_last or self._recorder.spent_on is not Phase.EVAL:  # half of an evaluation would pass for a short one
            self.accounts.pauses = ledger.pause_sums
        is_due = is_last or (not self._has_counted_bytes and self._training.steps > START_UP_STEPS)
        if is_due and not self._has_ended and _RESIDENT not in self._faults:
            self._has_ended = is_last  # an evaluation that joins the run later may find the optimizer gone
            with self._faults.guard(_RESIDENT):
                self._count_bytes(latest, is_last=is_last)
        if _PADDING not in self._faults:
            with self._faults.guard(_PADDING):
                self._count_tokens()
        if self.accounts.planned_steps is not None and _PROJECTING not in self._faults:
            with self._faults.guard(_PROJECTING):
                self.projection = projection(self._training)

    def added_to(self, summary: Summary, *, user_counts_tokens: bool) -> Summary:
        """Any thread may ask."""
        sample, resident, decoded = self.accounts.lengths, self.accounts.resident, self._decoder_tokens
        fraction, absent, estimated = sample.inputs.padding_fraction, dict(summary.absent), list(summary.estimated)
        ranks = summary.topology.data_parallel_size
        if fraction is None and summary.tokens:
            absent[FigureName.PADDING_FRACTION] = "no batch was seen on the host with an attention mask or labels"
        elif fraction is not None and (sample.batches < self._training.batches or ranks > 1):
            estimated.append(FigureName.PADDING_FRACTION)
        if self.projection is not None and self.projection.remaining_steps:
            estimated.append(FigureName.PROJECTION)
        summary = replace(
            summary,
            padding_fraction=fraction,
            decoder_tokens=round(decoded[0] * ranks * summary.steps / decoded[1]) if decoded else None,
            decoder_padding_fraction=sample.decoder.padding_fraction if decoded else None,
            memory=replace(summary.memory, resident=resident, largest_tensors=_largest(self.accounts.tensors) or None),
            projection=self.projection,
            absent=absent,
            estimated=estimated,
        )
        return summary if user_counts_tokens else with_real_tokens(summary)  # theirs may leave out the padding

    def _look_and_read(self, batch: object) -> BatchShape:
        """Stands in for the recorder's reader of shapes: for the first batch, and while a burst of them is sampled."""
        recorder, host = self._recorder, self._host_batches
        if not self._has_shown_models:
            self._has_shown_models = True
            self._on_search(self._model.models, batch)
        if recorder.loop is recorder.training:
            self._trains = True
            if not host.is_listening:
                host.look(batch)
            if host.is_listening or host.wanted <= 0:
                recorder.read_shape = self._read_shape
        return self._read_shape(batch)

    def _count_tokens(self) -> None:
        host, training, sample = self._host_batches, self._training, self._sample
        while host.found and sample.batches < training.batches:  # a loader runs ahead of training
            sample = sample.plus(*host.found.popleft())
        self._sample = sample
        if self._repair is not None and training.batches:
            self.accounts.repair_padding = self._repair.added_padding()
            sample = replace(sample, inputs=sample.inputs.padded_to(training.totals.tokens / training.batches))
        self.accounts.lengths = sample
        host.plan(training.batches)
        if host.wanted > 0 and not host.is_listening:
            self._recorder.read_shape = self._look_and_read
        has_decoder = self._has_decoder or sample.shows_a_decoder
        if count := decoder_tokens(training.shapes, labels_feed_a_decoder=has_decoder):
            # Beyond the shapes that are kept, batches are taken to be like those.
            self._decoder_tokens = round(count * training.batches / training.shapes.total()), training.steps

    def _count_bytes(self, latest: BatchShape, *, is_last: bool) -> None:
        """Once the optimizer has its state, and again at the end."""
        share_of, training = self._recorder.runtime.device_share, self._training
        if tensors := self._model.tensors(share_of, trains=self._trains):  # else the model is gone by now
            self.accounts.tensors = tuple(sorted(tensors, key=lambda tensor: -tensor.bytes))
        self._has_counted_bytes, self._has_decoder = True, self._has_decoder or self._model.has_decoder
        if training.setup.is_sharded and not is_last and self._recorder.loop is self._recorder.training:
            taken = {tensor.shape for tensor in tensors}
            large = [each for each in latest.arrays if each.shape not in taken and _may_be_large(each.shape)]
            self.accounts.batch_tensors = tuple(batch_tensors(large, share_of)) if large else ()


def _largest(tensors: Sequence[HeldTensor]) -> tuple[HeldTensor, ...]:
    """A gradient or a state that is no larger than its parameter would only repeat its name."""
    by_name: dict[str, HeldTensor] = {}
    for tensor in tensors:
        by_name.setdefault(tensor.name, tensor)
        if len(by_name) == _LARGEST_TENSORS:
            break
    return tuple(by_name.values())


def _may_be_large(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) * _WIDEST_ELEMENT_BYTES >= replication.LEAST_BYTES
