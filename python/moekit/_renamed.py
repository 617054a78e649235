"""Keeps the names of release 0.1 working beside the names that replaced them."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


def old_keywords(**new_names: str) -> Callable[[Function], Function]:
    """With `old="new"`, lets the function's parameter `new` also be given as `old`."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
            for old in new_names.keys() & keywords.keys():
                # `dataclasses.replace` passes the old name by itself, beside the caller's new one.
                if new_names[old] in keywords and not dataclasses.is_dataclass(self):
                    raise TypeError(f"{old} is the old name of {new_names[old]}: give only one")
                keywords.setdefault(new_names[old], keywords.pop(old))
            return function(self, *arguments, **keywords)

        return cast(Function, wrapper)

    return decorate


def _stored_as(old: str) -> property:
    return property(
        lambda self: getattr(self, old), lambda self, value: object.__setattr__(self, old, value)
    )


def old_attributes(**new_names: str) -> Callable[[Class], Class]:
    """With `old="new"`, gives the class's attribute and constructor keyword `new` both names.

    The value is stored under the old name. Existing pickles therefore load as they are, and
    `vars`, `dataclasses.fields` and `dataclasses.asdict` give the keys that programs rely on.
    """

    def decorate(cls: Any) -> Any:
        cls.__init__ = old_keywords(**new_names)(cls.__init__)
        for old, new in new_names.items():
            setattr(cls, new, _stored_as(old))
        if hasattr(cls, "__dataclass_fields__"):
            old_names = {new: old for old, new in new_names.items()}
            fields = [copy.copy(field) for field in cls.__dataclass_fields__.values()]
            for field in fields:
                field.name = old_names.get(field.name, field.name)
            cls.__dataclass_fields__ = {field.name: field for field in fields}
        return cls

    return decorate
