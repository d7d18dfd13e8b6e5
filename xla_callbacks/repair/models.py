"""What a model's classes and configuration say about padding. Nothing here runs it."""

import re
from dataclasses import replace
from typing import Any

from xla_callbacks.repair.rules import Obstacle, PaddingRules
from xla_callbacks.schema.repair import IDS, LABELS

# The types of transformers whose losses the tests hold against padding. Any other model gets a trial.
ENCODERS = ("albert", "bert", "distilbert", "electra", "roberta", "xlm-roberta")
ROTARY_DECODERS = ("gemma", "gemma2", "gpt_neox", "llama", "mistral", "phi", "qwen2", "qwen3")
DECODERS = ("gpt2", "opt", *ROTARY_DECODERS)
ENCODER_DECODERS = ("bart", "mt5", "t5")
_ROW_HEAD, _TOKEN_HEAD = "ForSequenceClassification", "ForTokenClassification"
_HEADS = {
    **dict.fromkeys(ENCODERS, (_ROW_HEAD, _TOKEN_HEAD, "ForMaskedLM")),
    **dict.fromkeys(DECODERS, (_ROW_HEAD, _TOKEN_HEAD, "ForCausalLM", "LMHeadModel")),
    **dict.fromkeys(ENCODER_DECODERS, ("ForConditionalGeneration",)),
}
_LIBRARIES = ("torch.nn.", "torch_xla.", "transformers.", "peft.")
_POSITION_TABLE = re.compile(r"(^|[._])(pos|position|positions|positional|pe|wpe)([._]|emb|enc|$)")
_NO_LIMIT = 10**6  # a tokenizer that has none gives a huge number


def rules_for(model: Any, tokenizer: Any = None) -> PaddingRules:
    """All that can be read from the two. Either may be None."""
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
    limit = getattr(tokenizer, "model_max_length", None)
    rules = PaddingRules(
        max_length=limit if isinstance(limit, int) and limit < _NO_LIMIT else None,
        pad_id=getattr(tokenizer, "pad_token_id", None),
        pads_left=getattr(tokenizer, "padding_side", None) == "left",
    )
    if model is None:
        return rules
    rules = replace(rules, max_length=longest_position(model) or rules.max_length, may_pad_left=False)
    if (inner := pretrained_in(model)) is None:
        return rules
    config, pad_id = inner.config, getattr(inner.config, "pad_token_id", None)
    has_pad_id = isinstance(pad_id, int) and 0 <= pad_id < getattr(config, "vocab_size", pad_id + 1)
    rules = replace(
        rules,
        pad_id=pad_id if has_pad_id else rules.pad_id,  # the one by which the model finds its last token
        has_decoder=bool(getattr(config, "is_encoder_decoder", False)),
    )
    if not is_known(model):
        return rules
    labels_rows = type(inner).__name__.endswith(_ROW_HEAD)
    rules = replace(
        rules,
        pad_id=rules.pad_id or 0,
        has_token_labels=not labels_rows,
        may_pad_left=config.model_type in ROTARY_DECODERS,
    )
    if labels_rows and config.model_type in DECODERS and not has_pad_id:
        reason = f"the model has no pad_token_id, so it classifies from the last position of {IDS}, padding or not"
        return rules.forbidding(Obstacle(IDS, reason))
    if labels_rows and (config.num_labels == 1 or config.problem_type not in (None, "single_label_classification")):
        return replace(rules, against_rows=Obstacle(LABELS, f"this model's loss has no ignore index for {LABELS}"))
    return rules


def is_known(model: Any) -> bool:
    """Whether it is a stock model of a tested type, at most with LoRA adapters, or sharded."""
    inner = pretrained_in(model)
    if inner is None or not type(inner).__name__.endswith(_HEADS.get(inner.config.model_type, ())):
        return False
    is_stock = all(type(module).__module__.startswith(_LIBRARIES) for module in model.modules())
    has_prompt = any(name.endswith("prompt_encoder") for name, _ in model.named_modules())
    return is_stock and not has_prompt and mixing_layer(model) is None


def pretrained_in(model: Any) -> Any:
    """The outermost model of transformers in it, or None."""
    for module in model.modules():
        if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
            return module
    return None


def mixing_layer(model: Any) -> Obstacle | None:
    for name, module in model.named_modules():
        if any(kind.__name__ == "_BatchNorm" for kind in type(module).__mro__):
            return Obstacle(None, f"{name or 'the model'} is a batch norm, whose statistics would count the padding")
    return None


def longest_position(model: Any) -> int | None:
    """By its configuration, else by the shortest table whose name says that it holds positions."""
    if (inner := pretrained_in(model)) is not None:
        config = inner.config
        rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
        limit = getattr(config, "max_position_embeddings", None)
        if "longrope" in (rope.get("rope_type"), rope.get("type")):  # it changes its frequencies beyond this
            limit = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
        tables = (module for name, module in inner.named_modules() if name.endswith("position_embeddings"))
        # RoBERTa and its kin count from after the pad id.
        offset = max((table.padding_idx + 1 for table in tables if getattr(table, "padding_idx", None)), default=0)
        return limit - offset if isinstance(limit, int) and limit > offset else None
    tensors = (*model.named_parameters(), *model.named_buffers())
    shapes = [tensor.shape for name, tensor in tensors if _POSITION_TABLE.search(name) and len(tensor.shape) > 1]
    return min((size for shape in shapes if (size := max(shape[:-1])) > 1), default=None)
