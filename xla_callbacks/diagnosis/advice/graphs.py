"""Cures for graphs that keep changing, that are never launched, or that take very long."""

from xla_callbacks.base.text import counted, percent
from xla_callbacks.diagnosis.advice.catalogue import Advice
from xla_callbacks.schema.findings import Remedy


def _effect(remedy: Remedy) -> str:
    graphs = counted(remedy.graphs_left or 1, "graph")
    return f"would leave about {graphs} for the sizes seen so far, with {percent(remedy.padding_fraction)} padding"


def _buckets(remedy: Remedy) -> str:
    sizes = ", ".join(map(str, remedy.value if isinstance(remedy.value, tuple) else ()))
    return f"buckets of {sizes} would leave about {remedy.graphs_left}, with {percent(remedy.padding_fraction)}"


# The batch

PAD_TO_MULTIPLE = Advice(
    "pad_to_multiple",
    lambda it: f"padding to a multiple of {it.value} (pad_to_multiple_of={it.value}) {_effect(it)}",
    huggingface=lambda it: f"pad_to_multiple_of={it.value} in the data collator {_effect(it)}",
)
PAD_TO_BUCKETS = Advice("pad_to_buckets", _buckets)
FIX_BATCH_SIZE = Advice(
    "fix_batch_size", lambda it: f"keep the batch size fixed; or padding it to a multiple of {it.value} {_effect(it)}"
)
DROP_LAST = Advice(
    "drop_last",
    "drop_last=True in the training DataLoader would save the graph for the short last batch, and skip its samples",
    huggingface="dataloader_drop_last=True in the TrainingArguments would save the graph for the short last batch",
)
SAME_FIELDS = Advice("same_fields", "give every batch the same fields, with the same types")

# A line of the step

INDEX_ON_DEVICE = Advice(
    "index_on_device",
    "a Python index becomes part of the graph: pass it as a device tensor, with index_select or index_copy_, or "
    "collect per-step values in a Python list",
)
KEEP_VALUE_FIXED = Advice(
    "keep_value_fixed", "{target} compiles its Python arguments in: keep them fixed, or draw them from a few values"
)
KEEP_SHAPE_FIXED = Advice(
    "keep_shape_fixed",
    "keep that tensor's shape the same in every step: pad it, or collect the pieces in a Python list and join them "
    "once, on the host",
)
RUN_SAME_OPS = Advice(
    "run_same_ops",
    "make every step run the same ops: compute both sides and choose with torch.where, or multiply by a 0/1 tensor",
)
MASK_LAYERS = Advice(
    "mask_layers",
    "run every layer in every step, and multiply its output by a 0/1 device tensor in place of skipping it",
)
CHOOSE_ON_DEVICE = Advice(
    "choose_on_device", "stack the candidates, and pick from them with index_select and a device tensor of indexes"
)
NUMBERS_AS_TENSOR = Advice(
    "numbers_as_tensor", 'put those numbers in one tensor, torch.tensor(numbers).to("xla"), and compute with that'
)
MASK_IN_PLACE_OF_SLICE = Advice(
    "mask_in_place_of_slice",
    "keep the index on the device: to cut at a length, multiply by the mask torch.arange(n, device=x.device) < length; "
    "to pick or write a row, use index_select or index_copy_ with index.view(1)",
)
GATHER_LESS_OFTEN = Advice(
    "gather_less_often", "reduce the sharded tensor on the device first, as with .mean(), or read it less often"
)
LOOK_FOR_THE_CHANGE = Advice(
    "look_for_the_change",
    "we could not find the line: look for a Python number in an index or a size, a tensor that grows, or a branch "
    "that changes",
)
FEWER_GRAPHS_IN_A_STEP = Advice(
    "fewer_graphs_in_a_step",
    "we know no general cure: look for a loop that reads the device in each turn, while its shapes or indexes change",
)

# Barriers, and the device

ADD_BARRIER = Advice(
    "add_barrier", "call torch_xla.sync() after optimizer.step(), or wrap the loader in MpDeviceLoader, which does"
)
ADD_EVALUATION_BARRIER = Advice(
    "add_evaluation_barrier",
    "call torch_xla.sync() after each batch, or wrap the loader in MpDeviceLoader, which does",
    lightning="call torch_xla.sync() in on_validation_batch_end (or on_test_batch_end): on one device, Lightning "
    "does not",
)
BARRIER_AFTER_MICRO_BATCH = Advice(
    "barrier_after_micro_batch", "call torch_xla.sync() after each micro-batch's backward(), not only at the update"
)
DECLARE_ACCUMULATION = Advice(
    "declare_accumulation", "if they make one optimizer step, also say so with steps(loader, accumulation={value})"
)
MOVE_MODEL = Advice(
    "move_model",
    'import torch_xla, and move the model and each batch with .to("xla")',
    lightning='use Trainer(accelerator="tpu")',
    huggingface="install torch_xla, and set PJRT_DEVICE=TPU",
    accelerate="install torch_xla, set PJRT_DEVICE=TPU, and pass the model through accelerator.prepare()",
)
CACHE_AND_SHORTEN = Advice(
    "cache_and_shorten",
    "keep compiled graphs between runs with torch_xla.runtime.initialize_cache(path), and shorten the graph: "
    "scan_layers for repeated layers, a barrier after each micro-batch",
)
LOOK_AT_TOP_OPS = Advice(
    "look_at_top_ops", "look at the trace's top ops, and check that the graph holds one step and not several"
)
