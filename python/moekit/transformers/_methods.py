"""Overrides a method of one model, whose class must stay transformers' own."""

import weakref
from collections.abc import Callable
from typing import Any


class Method:
    """Refers to its model weakly. A cycle would delay the freeing of the packed weights."""

    def __init__(self, model: Any, function: Callable[..., Any], *first: Any) -> None:
        self._model, self._function, self._first = weakref.ref(model), function, first

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(self._model(), *self._first, *arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (self._model(), self._function, *self._first)
