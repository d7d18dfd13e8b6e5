"""Wraps methods of one object, for the moments at which a trainer has no hook. Classes are never touched."""

import weakref
from collections.abc import Callable
from typing import Any

Around = Callable[..., Any]  # called as around(original, *args, **kwargs)
_COPYING = "__reduce_ex__"  # `copy` and `pickle` look for it on the object itself


class Patches:
    """Some wrapped methods, which can be given back together. A copy of their object has none of them."""

    def __init__(self) -> None:
        self._made: list[tuple[weakref.ref, str, _Wrapper]] = []

    def wrap(self, owner: Any, name: str, around: Around) -> bool:
        """Returns False if `owner` has no such method."""
        if not callable(getattr(owner, name, None)):
            return False
        if name != _COPYING and not self.has(owner):
            self.wrap(owner, _COPYING, _without_wrappers)
        wrapper = _Wrapper(owner, name, around)
        setattr(owner, name, wrapper)
        self._made.append((weakref.ref(owner), name, wrapper))
        return True

    def has(self, owner: Any) -> bool:
        return any(reference() is owner for reference, _, _ in self._made)

    def undo(self) -> None:
        for reference, name, wrapper in reversed(self._made):
            wrapper.around = None  # in case somebody has wrapped it in turn
            owner = reference()
            while owner is not None and isinstance(top := vars(owner).get(name), _Wrapper) and top.around is None:
                if top.earlier is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, top.earlier)
        self._made = []


class _Wrapper:
    """Holds its owner weakly, so that a trainer and its model are freed as soon as they would be without us.

    So it does not suit a method that users call on a temporary, as in `Trainer(...).train()`.
    """

    def __init__(self, owner: Any, name: str, around: Around) -> None:
        self.around: Around | None = around
        self.earlier = vars(owner).get(name)
        self._owner = weakref.ref(owner)
        self._function = getattr(type(owner), name, None)
        self.__name__, self.__doc__ = name, getattr(self._function, "__doc__", None)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.earlier or self._function.__get__(self._owner())  # type: ignore[union-attr]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self.earlier or self._function.__get__(self._owner())  # type: ignore[union-attr]
        return method(*args, **kwargs) if self.around is None else self.around(method, *args, **kwargs)


def _without_wrappers(reduce: Callable[[int], Any], protocol: int) -> Any:
    """Ours are bound to the original, so a copy that took them along would work on that."""
    recipe = reduce(protocol)
    if not (isinstance(recipe, tuple) and len(recipe) > 2 and isinstance(recipe[2], dict)):
        return recipe
    state = {}
    for name, value in recipe[2].items():
        is_wrapped = isinstance(value, _Wrapper)
        while isinstance(value, _Wrapper):
            value = value.earlier
        if value is not None or not is_wrapped:
            state[name] = value
    return (*recipe[:2], state, *recipe[3:])
