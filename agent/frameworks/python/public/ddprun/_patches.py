"""Temporary changes to a trainer's methods."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any


class Patches(contextlib.ExitStack):
    """They are made on classes, so that the program can still copy and pickle the objects."""

    def wrap(self, target: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` gets the bound method and then its arguments."""
        self.wrap_where(type(target), lambda each: each is target, name, around)

    def wrap_where(
        self, kind: type, is_target: Callable[[Any], bool], name: str, around: Callable[..., Any]
    ) -> None:
        original = _attribute(kind, name)
        _check_fit(kind, name, around)

        def wrapper(each: Any, *arguments: Any, **options: Any) -> Any:
            method = original.__get__(each, type(each))
            if is_target(each):
                return around(method, *arguments, **options)
            return method(*arguments, **options)

        self._replace(kind, name, wrapper)

    def wrap_property(self, target: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` gets a function that computes the value."""
        original = _attribute(type(target), name)

        def value_of(each: Any) -> Any:
            return around(lambda: original.fget(each)) if each is target else original.fget(each)

        self._replace(type(target), name, original.getter(value_of))

    def _replace(self, kind: type, name: str, value: object) -> None:
        if name in vars(kind):
            self.callback(setattr, kind, name, vars(kind)[name])
        else:
            self.callback(delattr, kind, name)
        setattr(kind, name, value)


def _attribute(kind: type, name: str) -> Any:
    if not hasattr(kind, name):
        raise AttributeError(f"{kind.__name__} has no {name}")
    return inspect.getattr_static(kind, name)


def _check_fit(kind: type, name: str, around: Callable[..., Any]) -> None:
    """Another release's method may take other arguments, and must then be left as it is."""
    ours = list(inspect.signature(around).parameters.values())[1:]
    theirs = [each for each in inspect.signature(getattr(kind, name)).parameters if each != "self"]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in ours)
    if not takes_any and [each.name for each in ours] != theirs:
        raise TypeError(f"{kind.__name__}.{name} takes ({', '.join(theirs)})")
