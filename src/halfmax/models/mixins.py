"""How a module is changed: its class becomes a subclass with the same name, and a mixin in front.

The module stays the same object, with its parameters and hooks. Unlike a replaced `forward` attribute, a class is
right for every copy of the module too, and makes no reference cycle.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType
from typing import Any

import torch

Decisions = Iterator[tuple[str, str | None]]
"""For each part of a module, its name and why it was left, or None if it was replaced."""

_FALLBACKS = "_halfmax_fallbacks"


class Mixin:
    """The base of every mixin. Its methods reach the stock ones through `super()`."""

    _stock_class: type
    _mixins: tuple[type["Mixin"], ...]

    @staticmethod
    def _restore(module: Any) -> None:
        """Take back what was changed apart from the class."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The subclass cannot be found by its name, so a pickle says how to make it."""
        return _new, (self._stock_class, self._mixins), self.__getstate__()


def _new(stock_class: type, mixins: tuple[type, ...]) -> Any:
    return object.__new__(_subclass(stock_class, mixins))


@cache
def _subclass(stock_class: type, mixins: tuple[type, ...]) -> type:
    namespace = {name: getattr(stock_class, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"_stock_class": stock_class, "_mixins": mixins}
    for mixin in mixins:
        if hasattr(mixin, "_methods"):
            namespace |= mixin._methods(stock_class)
    return type(stock_class.__name__, (*mixins, stock_class), namespace)


def stock_class(module: Any) -> Any:
    return vars(type(module)).get("_stock_class", type(module))


def mix_in(module: Any, mixin: type[Mixin]) -> None:
    if not isinstance(module, mixin):
        mixins: Any = (*vars(type(module)).get("_mixins", ()), mixin)
        module.__class__ = _subclass(stock_class(module), mixins)


def restore(module: Any) -> None:
    if isinstance(module, Mixin):
        for mixin in module._mixins:
            mixin._restore(module)
        vars(module).pop(_FALLBACKS, None)
        module.__class__ = _without_mixins(type(module))


def _without_mixins(cls: Any) -> Any:
    """Parametrizations and FSDP also make subclasses. One that was made on top of ours is made again without it."""
    if "_stock_class" in vars(cls):
        return cls._stock_class
    if not issubclass(cls, Mixin):
        return cls
    return type(cls.__name__, tuple(map(_without_mixins, cls.__bases__)), dict(vars(cls)))


def note_fallback(module: Any, part: str, reason: str) -> None:
    """Record for the report that a call ran the stock code."""
    if not torch.compiler.is_compiling():
        vars(module).setdefault(_FALLBACKS, {})[part, reason] = None


def fallbacks(module: Any) -> list[tuple[str, str]]:
    return list(vars(module).get(_FALLBACKS, ()))


@cache
def words_in(function: Callable[..., Any]) -> frozenset[str]:
    """The parameters, globals, attributes and strings that a function's code names."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return frozenset(_words(code))


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, CodeType):
        parameters = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        yield from _words((parameters, value.co_names, value.co_consts))
    elif isinstance(value, tuple | frozenset):
        for each in value:
            yield from _words(each)
