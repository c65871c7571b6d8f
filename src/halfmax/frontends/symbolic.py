"""Symbolic tracing by `torch.fx`, in which a call of a public function becomes one node of the graph."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def traceable(function: Function) -> Function:
    """Decorates a public function, so that it records itself when an argument is a `torch.fx.Proxy`."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # The function raises on a Proxy. Looking for one only after an exception keeps ordinary calls fast.
        try:
            return function(*args, **kwargs)
        except Exception:
            fx = sys.modules.get("torch.fx")
            proxies = [each for each in (*args, *kwargs.values()) if fx and isinstance(each, fx.Proxy)]
            if not proxies:
                raise
        return proxies[0].tracer.create_proxy("call_function", call, args, kwargs)

    # torch.compile limits the recompilations of each code object, so the functions must not share one.
    wrapper: Any = call
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return wrapper
