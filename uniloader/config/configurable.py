"""`@configurable`: one callable that takes either plain arguments or a config."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from yacs.config import CfgNode as YacsCfgNode


def configurable(init_func: Any = None, *, from_config: Callable[..., dict[str, Any]] | None = None) -> Any:
    """Let a constructor, or a function, also be called with a config as its first argument.

    On `__init__` it pairs with the classmethod `from_config(cls, cfg, ...)`, which returns the plain
    arguments; on a function, write `@configurable(from_config=f)`. Further arguments go to `from_config`
    where it names them, and otherwise override its result.
    """
    if init_func is None:
        if from_config is None:
            raise TypeError("Write @configurable on __init__, or @configurable(from_config=f) on a function.")
        return functools.partial(_configurable_function, from_config=from_config)
    if init_func.__name__ != "__init__":
        raise TypeError(f"On the function {init_func.__name__}, write @configurable(from_config=f).")

    @functools.wraps(init_func)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        if not _has_config(args, kwargs):
            init_func(self, *args, **kwargs)
        elif inspect.ismethod(translate := getattr(type(self), "from_config", None)):
            init_func(self, **_plain_arguments(translate, args, kwargs))
        else:
            raise TypeError(f"{type(self).__name__} is @configurable, so it needs a from_config classmethod.")

    return init


def _configurable_function(function: Callable[..., Any], from_config: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _has_config(args, kwargs):
            return function(**_plain_arguments(from_config, args, kwargs))
        return function(*args, **kwargs)

    call.from_config = from_config  # type: ignore[attr-defined]
    return call


def _has_config(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return isinstance(args[0] if args else kwargs.get("cfg"), YacsCfgNode)


def _plain_arguments(from_config: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    parameters = inspect.signature(from_config).parameters
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values()):
        return from_config(*args, **kwargs)
    named = {name: value for name, value in kwargs.items() if name in parameters}
    overrides = {name: value for name, value in kwargs.items() if name not in parameters}
    return {**from_config(*args, **named), **overrides}
