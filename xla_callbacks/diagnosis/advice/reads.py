"""Cures for the user's own reads and waits, and for ops that run on the host."""

from xla_callbacks.diagnosis.advice.catalogue import Advice

READ_LATER = Advice(
    "read_later",
    "keep it as a tensor (add up value.detach()), and read it only on logging steps, in xm.add_step_closure",
    lightning="pass the tensor itself to self.log(), or add it up on the device and read it once per epoch",
    huggingface="keep it as a tensor (add up value.detach()), and read it only on logging steps, in log() or on_log",
)
DECIDE_ON_DEVICE = Advice(
    "decide_on_device", "keep the decision on the device with torch.where, or check it only on logging steps"
)
CLAMP_ON_DEVICE = Advice(
    "clamp_on_device", "use tensor.clamp(), or torch.minimum and torch.maximum, in place of Python's {target}"
)
GIVE_NUM_CLASSES = Advice("give_num_classes", "pass num_classes to one_hot")
NUMBER_AS_OPERAND = Advice(
    "number_as_operand",
    "leave {value} out of {target}, and multiply by the tensor yourself, as in x.add_(y * scale)",
)
SIZE_FROM_HOST = Advice(
    "size_from_host", "give {target} a fixed Python number, and mask what is beyond the size that you need"
)
KEEP_ON_DEVICE = Advice(
    "keep_on_device",
    "keep that data on the device, and whatever is computed from it, such as an average of weights; copy it to the "
    "host only when you need it there",
)
CLOSURE_LESS_OFTEN = Advice("closure_less_often", "add the closure only on logging steps, or pass run_async=True")
REMOVE_WAIT = Advice("remove_wait", "remove the wait; the rates here are measured without one")
FIX_ALL_READS = Advice(
    "fix_all_reads",
    "the time is only gained once every host_sync warning is fixed, since one read keeps the host waiting",
)

MASK_IN_PLACE_OF_SELECTION = Advice(
    "mask_in_place_of_selection",
    "the result's shape depends on the data: keep the shape, with torch.where(mask, x, 0) or a weighted sum such as "
    "(x * mask).sum() / mask.sum()",
)
SORT_IN_PLACE_OF_UNIQUE = Advice(
    "sort_in_place_of_unique",
    "the result's shape depends on the data: use sort, or count into a tensor of fixed size with scatter_add",
)
COUNT_INTO_FIXED_SIZE = Advice(
    "count_into_fixed_size", "count into a tensor of fixed size, with scatter_add or one_hot(x, n).sum(0)"
)
WRITE_OUT_GLU = Advice("write_out_glu", "in place of glu, write a, b = x.chunk(2, dim), and then a * b.sigmoid()")
RESIZE_BILINEAR = Advice(
    "resize_bilinear", 'use mode="bilinear" in place of bicubic, which changes the result a little'
)
NO_KNOWN_REPLACEMENT = Advice(
    "no_known_replacement", "we know no replacement for {target}: write it with other ops, or run it less often"
)
