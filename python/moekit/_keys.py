"""Names objects by tensors, which is how an operator in a compiled graph finds its layer.

torch.compile would take a plain number for a constant, and compile again for each layer. It takes a
tensor for one more input. Keys are plain numbers only until the operators are imported, so that
making a layer does not need torch.
"""

import itertools
from collections.abc import Callable
from typing import Any, Self
from weakref import WeakValueDictionary

from . import _fork

_owners: "WeakValueDictionary[int, Keyed]" = WeakValueDictionary()
_numbers = itertools.count()
_make_key: Callable[[int], Any] = int


class Keyed:
    """The key is in a slot, so that `vars` and pickles leave it out. A copy gets its own."""

    __slots__ = ("_key",)
    _key: Any

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        with _fork.lock:
            _owners[number := next(_numbers)] = self
            object.__setattr__(self, "_key", _make_key(number))
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


def make_keys_with(make_key: Callable[[int], Any]) -> None:
    global _make_key
    with _fork.lock:
        _make_key = make_key
        for number, owner in list(_owners.items()):
            object.__setattr__(owner, "_key", make_key(number))


def owner_of(key: Any) -> Any:
    if (owner := _owners.get(int(key))) is None:
        raise ValueError("a compiled graph still needs an object of moekit's that has been freed")
    return owner
