"""Names the layers that run in one step and not in another."""

import sys
import weakref
from typing import Any

from xla_callbacks.probes.resident import instances_of, outermost_modules
from xla_callbacks.probes.stacks import Stack

LayerCalls = dict[int, tuple[weakref.ref, Stack]]  # by a module's id: the module, and its first call


def layers_that_differ(these: LayerCalls, those: LayerCalls) -> dict[str, Stack]:
    """Their names, each with a stack that called it. A layer stands for all that are inside it."""
    calls = [call for key, call in (these | those).items() if (key in these) != (key in those)]
    # One without weights, such as a loss, may be made anew in every step.
    layers = [
        (layer, stack) for reference, stack in calls if (layer := reference()) is not None and _has_weights(layer)
    ]
    if not layers:
        return {}
    names = _names_by_id()
    inner = {id(part) for layer, _ in layers for part in layer.modules() if part is not layer}
    return {names.get(id(layer), type(layer).__name__): stack for layer, stack in layers if id(layer) not in inner}


def _has_weights(layer: Any) -> bool:
    return next(layer.parameters(), None) is not None


def _names_by_id() -> dict[int, str]:
    """Each module's path from the outermost that holds it, which may be a list that is never called."""
    roots = outermost_modules(instances_of(sys.modules["torch"].nn.Module))
    return {
        id(part): f"{type(root).__name__}.{path}".rstrip(".") for root in roots for path, part in root.named_modules()
    }
