"""What kind of work an op is, from the little that each backend records about it."""

import re
from functools import lru_cache
from typing import NamedTuple

from xla_callbacks.schema.trace import OpClass
from xla_callbacks.traces.figures import clipped
from xla_callbacks.traces.op_costs import UNKNOWN_COST, OpCost, cost_of
from xla_callbacks.traces.table import Label

CLASSES = tuple(OpClass)

_CONTAINERS = ("while", "call", "conditional")
_COLLECTIVE = re.compile(r"all-reduce|all-gather|all-to-all|reduce-scatter|collective|[nr]ccl")
_MATRIX = re.compile(r"convolution|^(ragged-)?dot$|matmul|gemm")
_COPY = re.compile(r"^(copy|async|slice|dynamic-(update-)?slice)-(start|update|done)|^(host )?(send|recv)|feed|memcpy")
_MOVEMENT = re.compile(
    r"data formatting|memset|^(copy|transpose|reshape|bitcast|broadcast|concatenate|pad|reverse|gather|scatter)$|slice$"
)
_OPAQUE = re.compile(r"custom-call|^(while|call|conditional|unknown|tuple|get-tuple-element)$")
_KERNELS = (  # a GPU records kernels, not ops
    ("collective", re.compile(r"[nrhxe]ccl|^all[-_]?(reduce|gather|to[-_]?all)|^reduce[-_]?scatter|^collective")),
    (
        "memcpy",
        re.compile(r"memcpy|copybuffer|(?<![a-z])(dma|[hd](2|to)[hd])(?![a-z])|(host|device).?to.?(host|device)"),
    ),
    ("memset", re.compile(r"memset|fillbuffer")),
    ("convolution", re.compile(r"conv(?!ert)|[wd]grad|fprop")),
    (
        "matmul",
        re.compile(r"gemm|gemv|matmul|cublas|cutlass|nvjet|^cijk_|fmha|flash|(?<![a-z])(dot|b?mm|addmm)(?![a-z])"),
    ),
    ("data formatting", re.compile(r"transpose|concatenate|^copy")),
    ("fusion", re.compile(r"fusion")),
)
_LOW_KERNEL = re.compile(r"bf16|bfloat16|fp?16|half|hgemm|h(884|1688|16816)|_[bh][bhs]s_|e4m3|e5m2|fp8|int8|i8i8")
_FULL_KERNEL = re.compile(r"[sd]gemm|tf32|fp?32|f64|scudnn|_[sd]_?b_")
_MATRIX_TYPE = re.compile(r"\b([a-z]+?)(\d+)\w*\[[^\],]*,")  # of an operand with two dimensions or more
_OPERANDS = re.compile(r" [a-z][a-z-]*\(")
_NUMBERING = re.compile(r"(\.(\d+|clone|remat\d*))+$")
_TRANSFORM = re.compile(r"(?:transpose|jvp|vmap|remat|checkpoint)\((.*)\)")
_PLUMBING = re.compile(r"p?jit(\(.*)?|pmap\(.*|while|body|cond|shard_map|closed_call|checkpoint|branch_\d+_fun|")


class OpKind(NamedTuple):
    """What all runs of one op have in common."""

    name: str
    category: str
    op_class: OpClass
    is_container: bool  # a loop or call, whose time and FLOPs are those of the ops inside
    is_copy: bool  # between memories, unlike a transpose
    low_precision: bool | None
    cost: OpCost
    framework_op: str | None
    scopes: tuple[str, ...]


def describe(label: Label, *, on_gpu: bool) -> OpKind:
    """`on_gpu` stands for any device that records kernels, not XLA's ops."""
    stats = label.stats
    category = stats.get("hlo_category") or (_kernel_category(label) if on_gpu else _opcode(label.name))
    op_class = _class(category.lower())
    if category.startswith("async") and _COLLECTIVE.search(label.name):
        op_class = OpClass.COLLECTIVE
    framework_op, scopes = origin(_path(stats))
    return OpKind(
        name=clipped(label.name),
        category=clipped(category, 40),
        op_class=op_class,
        is_container=category in _CONTAINERS,
        is_copy=op_class is OpClass.DATA_MOVEMENT and bool(_COPY.search(category.lower())),
        low_precision=_is_low_precision(label) if op_class is OpClass.MATRIX else None,
        cost=UNKNOWN_COST if category in _CONTAINERS else cost_of(label),
        framework_op=framework_op,
        scopes=scopes,
    )


def unnumbered(name: str) -> str:
    """An XLA op's name without what changes from compile to compile: "fusion" for "%fusion.12.clone"."""
    return _NUMBERING.sub("", name.lstrip("%").partition(" ")[0][:200])


def _opcode(name: str) -> str:
    """An op is named after its opcode, and a fusion after its parts."""
    name = unnumbered(name)
    if "fusion" in name:
        return "dot" if "dot" in name.split("_") else "fusion"
    return name.removeprefix("wrapped_") or "unknown"


def _kernel_category(label: Label) -> str:
    names = (label.name.lower(), label.stats.get("hlo_op", "").lower(), label.stats.get("category", "").lower())
    return next((category for category, pattern in _KERNELS if any(map(pattern.search, names))), "kernel")


@lru_cache(maxsize=1024)
def _class(category: str) -> OpClass:
    for op_class, pattern in (
        (OpClass.COLLECTIVE, _COLLECTIVE),
        (OpClass.MATRIX, _MATRIX),
        (OpClass.DATA_MOVEMENT, _COPY),
        (OpClass.DATA_MOVEMENT, _MOVEMENT),
        (OpClass.OTHER, _OPAQUE),
    ):
        if pattern.search(category):
            return op_class
    return OpClass.VECTOR


def _is_low_precision(label: Label) -> bool | None:
    """One narrow operand is enough: a fusion also takes the 32-bit biases and weights that it updates."""
    text = label.stats.get("long_name", "")[:20_000]
    if operands := _OPERANDS.search(text):
        types = [(kind, bits) for kind, bits in _MATRIX_TYPE.findall(text, operands.end()) if len(bits) < 3]
        if any(int(bits) <= 16 for _, bits in types):
            return True
        if any(kind == "f" for kind, _ in types):
            return False
    name = label.name.lower()
    return True if _LOW_KERNEL.search(name) else False if _FULL_KERNEL.search(name) else None


def _path(stats: dict[str, str]) -> str:
    if not (path := stats.get("tf_op", "")).startswith("XlaModule"):
        return path
    # On a GPU that is a placeholder, and `name` holds the path, or just the name of an argument.
    return name if "/" in (name := stats.get("name", "")) else ""


@lru_cache(maxsize=4096)
def origin(path: str) -> tuple[str | None, tuple[str, ...]]:
    """The framework's op and the scopes around it, from a path such as "jit(step)/encoder.3/dot_general:"."""
    *outer, last = re.sub(r"(?<!:):\w*$", "", path[:2000]).split("/")
    names = [_bare(part) for part in outer]
    # Under torchax the path ends in a JAX primitive, and the user knows the op by its name in PyTorch.
    op = next((name for name in reversed(names) if name.startswith("aten::")), _bare(last).partition("[")[0])
    scopes = (name for name in names if not _PLUMBING.fullmatch(name) and not name.startswith("aten::"))
    return clipped(op) or None, tuple(dict.fromkeys(map(clipped, scopes)))


def _bare(name: str) -> str:
    while match := _TRANSFORM.fullmatch(name):
        name = match[1]
    return re.sub(r"\.\d+$", "", name)  # torch_xla numbers each use of a scope
