"""Checks the shapes and dtypes in annotations at run time, for jaxtyping's import hook. mypy checks the other types."""

import collections
import functools
import inspect
import sys
import types
import typing

import jax
import jaxtyping
import numpy as np

# JAX takes NumPy's arrays wherever it takes its own, and `eval_shape` gives shapes in place of either.
ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


def check(function):
    signature = inspect.signature(function)

    @functools.cache
    def hints():
        # Names imported only for type checkers are not there to be found, and need no check.
        known = vars(jaxtyping) | vars(sys.modules[function.__module__]) | vars(sys.modules["builtins"]) | {"np": np}
        names = collections.defaultdict(lambda: typing.Any, known)
        return {key: _evaluated(hint, names) for key, hint in function.__annotations__.items()}

    @functools.wraps(function)
    def checked(*arguments, **keywords):
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            _require(value, hints().get(name), name)
        _require(result := function(*arguments, **keywords), hints().get("return"), "the result")
        return result

    return checked


def _evaluated(hint, names):
    return eval(hint, {}, names) if isinstance(hint, str) and "[" in hint else hint


def _require(value, hint, name):
    hint = hint.__value__ if isinstance(hint, typing.TypeAliasType) else hint
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType) and isinstance(value, ARRAYS):
        _require(value, next(filter(_is_array, members), None), name)
    elif origin is tuple and isinstance(value, tuple):
        for item, member in zip(value, members[:1] * len(value) if ... in members else members, strict=True):
            _require(item, member, name)
    elif _is_array(hint) and isinstance(value, ARRAYS):
        if not isinstance(value, hint.dtype[typing.Any, hint.dim_str]):
            raise TypeError(f"{name} is {value.dtype}{list(value.shape)}, not {hint.__name__}")
    elif isinstance(hint, type) and hasattr(hint, "_fields") and isinstance(value, hint):
        with jaxtyping.jaxtyped("context"):  # A named tuple's axes are its own.
            for field, member in hint.__annotations__.items():
                _require(getattr(value, field), member, f"{name}.{field}")


def _is_array(hint):
    return isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray)
