"""Cures for what a trace shows."""

from xla_callbacks.diagnosis.advice.catalogue import Advice

TRACE_THE_DEVICE = Advice(
    "trace_the_device",
    "trace inside the process that drives the TPU, over steps that run a graph, and check that libtpu is "
    "the version that torch_xla asks for",
)
LOAD_IN_WORKERS = Advice(
    "trace_load_in_workers",
    "raise the DataLoader's num_workers and prefetch_factor, and do heavy preprocessing ahead of the run",
)
COPY_IN_BACKGROUND = Advice(
    "trace_copy_in_background",
    "copy batches in the background with MpDeviceLoader, send fewer and smaller tensors (uint8 images, not "
    "float32), and keep results on the device",
)
KEEP_ON_DEVICE = Advice(
    "keep_in_device_memory",
    "keep the tensors in device memory: offload less to the host, or shard or rematerialise to make room",
)
HIDE_COLLECTIVES = Advice(
    "hide_collectives",
    "give each device more work between collectives (a larger batch, or gradient accumulation), reduce "
    "gradients in bfloat16, and look for a slow rank that the others wait for",
)
FEED_THE_DEVICE = Advice(
    "trace_feed_the_device",
    "give the device more work for each step (a larger batch), or spend less in Python with torch.compile",
)
USE_BFLOAT16 = Advice(
    "trace_use_bfloat16",
    "train in bfloat16: torch.autocast, Lightning's precision='bf16-true' or Hugging Face's --bf16",
)
TRACE_LATER = Advice(
    "trace_later_steps",
    "if this is start-up, trace later steps (raise profiling_warmup_steps); if not, keep shapes fixed",
)
KEEP_SHAPES = Advice(
    "trace_keep_shapes",
    "keep every shape the same from step to step: pad batches to a few fixed lengths, and use drop_last",
)
