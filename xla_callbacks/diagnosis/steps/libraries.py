"""Recognises, from a stack, the libraries that read the device or change the graph on the user's behalf."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

from xla_callbacks.diagnosis.advice import libraries as advice
from xla_callbacks.diagnosis.advice.catalogue import Advice
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.probes import stacks
from xla_callbacks.schema.findings import Remedy
from xla_callbacks.schema.names import Phase


class LibraryBehaviour(NamedTuple):
    """Something that a library is known to do, and the cure for it."""

    modules: tuple[str, ...]  # any of these is part of the module's name
    functions: tuple[str, ...]  # patterns; any function if empty
    topic: str  # a finding's identity in `compare`, so it must not change
    name: str
    cure: Advice | Callable[[Evidence], Advice] | None  # a function chooses by the run's settings
    is_expected: bool = False  # the trainer's own logging or gathering, which the user asked for
    only_innermost: bool = False  # only if it made the call itself: it is often on the stack of others
    unless: str = ""  # a function that shows that it was something else

    def remedies(self, evidence: Evidence) -> tuple[Remedy, ...]:
        if self.cure is None:
            return ()
        return ((self.cure if isinstance(self.cure, Advice) else self.cure(evidence))(),)


def cure_for_generate(evidence: Evidence) -> Advice:
    by_the_trainer = evidence.phase is Phase.EVAL and evidence.setup.settings.get("predict_with_generate")
    return advice.EVALUATE_WITHOUT_GENERATE if by_the_trainer else advice.GENERATE


def _cure_for_joined_outputs(evidence: Evidence) -> Advice:
    """Moving a sharded tensor to the host compiles a graph each time."""
    return advice.OUTPUTS_APART if evidence.setup.is_sharded else advice.OUTPUTS_TO_HOST


def _cure_for_the_token_count(evidence: Evidence) -> Advice:
    is_off = evidence.setup.settings.get("include_num_input_tokens_seen") in (False, "no")
    return advice.NO_KNOWN_SETTING if is_off else advice.TOKEN_COUNT


_MASKS = ("transformers.masking_utils", "transformers.modeling_attn_mask_utils")
_GENERATE = LibraryBehaviour(
    ("transformers.generation",),
    (),
    "generate",
    "generate(), which checks after each token whether to stop",
    cure_for_generate,
)
_METRIC_CHECKS = LibraryBehaviour(
    ("torchmetrics",), ("*_validation", "*_nan_check_input"), "torchmetrics", "torchmetrics", advice.TORCHMETRICS
)

_PACKING = LibraryBehaviour(
    ("torch.nn.utils.rnn",),
    ("pack_*",),
    "packed_sequence",
    "packing, which goes by the lengths",
    advice.MASK_IN_PLACE_OF_PACKING,
)

# The first that matches counts.
READS = (
    _PACKING,
    LibraryBehaviour(
        ("callbacks.timer",),
        (),
        "lightning_max_time",
        "Lightning's max_time, which broadcasts its decision in every step",
        advice.LIGHTNING_MAX_TIME,
    ),
    LibraryBehaviour(
        ("callbacks.model_checkpoint",),
        ("on_train_batch_end",),
        "lightning_train_time_interval",
        "ModelCheckpoint's train_time_interval, which broadcasts its decision in every step",
        advice.LIGHTNING_TRAIN_TIME_INTERVAL,
        unless="_save_checkpoint",
    ),
    LibraryBehaviour(
        ("strategies.xla", "strategies.xla_fsdp"),
        ("reduce",),
        "lightning_sync_dist",
        "Lightning's sync_dist=True, which reduces on the host",
        advice.LIGHTNING_SYNC_DIST,
    ),
    LibraryBehaviour(
        ("logger_connector.logger_connector",),
        ("log_metrics",),
        "lightning_logging",
        "Lightning's logging",
        advice.LIGHTNING_LOGGING,
        is_expected=True,
    ),
    LibraryBehaviour(
        ("logger_connector.result", "callbacks.progress"),
        ("metrics", "get_metrics", "set_postfix"),
        "lightning_progress_bar",
        "Lightning's progress bar",
        advice.LIGHTNING_PROGRESS_BAR,
    ),
    LibraryBehaviour(
        ("transformers.trainer",),
        ("_track_num_input_tokens",),
        "token_count",
        "the Trainer's token count",
        advice.TOKEN_COUNT,
    ),
    LibraryBehaviour(
        ("transformers.trainer",),
        ("_inner_training_loop",),
        "token_count",
        "the Trainer's token count",
        _cure_for_the_token_count,
        only_innermost=True,
    ),
    _GENERATE,
    LibraryBehaviour(
        _MASKS,
        ("find_packed_sequence_indices",),
        "packed_sequences_check",
        "transformers' check for packed sequences",
        advice.PACKED_SEQUENCES_CHECK,
    ),
    LibraryBehaviour(
        _MASKS,
        (
            "_ignore_causal_mask_sdpa",
            "_prepare_4d_causal_attention_mask_for_sdpa",
            "_prepare_4d_attention_mask_for_sdpa",
        ),
        "attention_mask_check",
        "transformers' attention-mask check",
        advice.ATTENTION_MASK_CHECK,
    ),
    LibraryBehaviour(
        _MASKS,
        ("_ignore_bidirectional_mask_sdpa",),
        "attention_mask_check",
        "transformers' attention-mask check",
        advice.ENCODER_MASK_CHECK,
    ),
    LibraryBehaviour(_MASKS, (), "attention_mask_check", "transformers' attention-mask check", advice.NO_KNOWN_SETTING),
    LibraryBehaviour(
        ("transformers.modeling_utils",),
        ("warn_if_padding_and_no_attention_mask",),
        "padding_check",
        "transformers' check for padding without a mask",
        advice.PADDING_CHECK,
    ),
    LibraryBehaviour(
        ("transformers.trainer_pt_utils",),
        ("to_cpu_and_numpy",),
        "trainer_predictions",
        "the Trainer's collecting of predictions",
        None,
        is_expected=True,
    ),
    LibraryBehaviour(
        ("accelerate.utils.operations",),
        ("_pad_across_processes",),
        "accelerate_gather",
        "Accelerate's gathering of outputs",
        None,
        is_expected=True,
    ),
    LibraryBehaviour(
        ("trl.trainer.sft_trainer",),
        ("compute_loss",),
        "trl_token_metrics",
        "TRL's logging of token metrics",
        advice.TRL_TOKEN_METRICS,
        only_innermost=True,
    ),
    LibraryBehaviour(("trl.trainer",), (), "trl_trainer", "TRL's trainer", advice.TRL_TRAINER, only_innermost=True),
    _METRIC_CHECKS,
    LibraryBehaviour(("torchmetrics",), ("compute",), "torchmetrics", "torchmetrics", advice.TORCHMETRICS),
    LibraryBehaviour(("torchmetrics",), (), "torchmetrics", "torchmetrics", advice.NO_KNOWN_SETTING),
    LibraryBehaviour(
        ("grad_scaler",), (), "grad_scaler", "the gradient scaler's check for infinities", advice.GRAD_SCALER
    ),
    LibraryBehaviour(
        ("torch.nn.utils.clip_grad", "torch_xla._patched_functions"),
        ("*clip_grad*", "*total_norm"),
        "grad_clipping",
        "gradient clipping",
        advice.GRAD_CLIPPING,
    ),
    LibraryBehaviour(
        ("torch.distributions.distribution",),
        ("__init__", "_validate_sample"),
        "distribution_validation",
        "torch.distributions, which validates its arguments",
        advice.DISTRIBUTION_VALIDATION,
    ),
    LibraryBehaviour(
        ("torch.nn.modules.transformer",),
        ("_detect_is_causal_mask",),
        "causal_mask_check",
        "torch's check whether a mask is causal",
        advice.CAUSAL_MASK_CHECK,
    ),
    LibraryBehaviour(
        ("torch.optim.lr_scheduler",),
        ("step",),
        "scheduler",
        "the learning-rate scheduler",
        advice.PLATEAU_SCHEDULER,
        only_innermost=True,
    ),
    LibraryBehaviour(
        ("torch.optim.lr_scheduler", "torch.optim.swa_utils"),
        (),
        "optimizer_helper",
        "torch.optim",
        advice.NO_KNOWN_SETTING,
        only_innermost=True,
    ),
    LibraryBehaviour(
        ("torch.optim.", "transformers.optimization"),
        (),
        "optimizer",
        "the optimizer",
        advice.OPTIMIZER,
        only_innermost=True,
    ),
    LibraryBehaviour(
        ("torch._tensor", "torch.autograd"),
        ("backward", "_engine_run_backward"),
        "backward",
        "a gradient hook or an autograd.Function",
        advice.BACKWARD,
        only_innermost=True,
    ),
    LibraryBehaviour(
        ("loops.prediction_loop",),
        ("_predict_step",),
        "lightning_predictions",
        "Lightning's collecting of predictions",
        None,
        is_expected=True,
    ),
    LibraryBehaviour(("tqdm",), (), "progress_bar", "the progress bar", advice.PROGRESS_BAR),
    LibraryBehaviour(("tensorboard", "wandb", "mlflow"), (), "logger", "the logger", advice.LOGGER),
    LibraryBehaviour(
        ("transformers.trainer",),
        ("_maybe_log_save_evaluate",),
        "trainer_logging",
        "the Trainer's logging",
        advice.TRAINER_LOGGING,
        is_expected=True,
        unless="evaluate",
    ),
)

FALLBACKS = (_GENERATE, _METRIC_CHECKS)

CHANGES = (
    _PACKING,
    LibraryBehaviour(
        ("transformers.trainer_pt_utils",),
        ("nested_concat", "torch_pad_and_concatenate"),
        "trainer_outputs",
        "the Trainer, which joins each batch's outputs to all earlier ones on the device",
        _cure_for_joined_outputs,
    ),
    LibraryBehaviour(
        ("transformers.generation", "transformers.cache_utils"),
        (),
        "generate",
        "generate(), whose cache grows with each token",
        cure_for_generate,
    ),
    LibraryBehaviour(
        ("torchmetrics",),
        (),
        "torchmetrics",
        "torchmetrics, which keeps every batch's outputs",
        advice.TORCHMETRICS_GRAPHS,
    ),
)


def recognise(known: tuple[LibraryBehaviour, ...], stack: stacks.Stack) -> LibraryBehaviour | None:
    inside, _ = stacks.split(stack)
    functions = {call.function for call in inside}
    for behaviour in (each for each in known if each.unless not in functions):
        for call in inside[:1] if behaviour.only_innermost else inside:
            in_module = any(module in call.module for module in behaviour.modules)
            if in_module and any(fnmatchcase(call.function, name) for name in behaviour.functions or ("*",)):
                return behaviour
    return None


def where_to_edit(stack: stacks.Stack) -> tuple[Remedy, ...]:
    """To go with a cure that rewrites a line, if that line is not the user's. A call of torch's can be replaced."""
    function = stacks.library_function(stack)
    return (advice.INSIDE_A_LIBRARY(function),) if function and not function.startswith("torch.") else ()
