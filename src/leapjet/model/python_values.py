"""List what a piece of Python code depends on, as named bytes that are alike in every process.

A pickle would not do: it names a module's function without its code, and records file names, line
numbers and the working state of libraries. Here a user's own code is followed wherever it leads,
and a library's is only named.
"""

import contextlib
import datetime
import dis
import enum
import functools
import numbers
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import scipy.sparse
from pytensor.compile import Function
from pytensor.graph.basic import Variable

from leapjet.model import identity

type NamedValue = tuple[str, object]

_PLAIN = str | bytes | numbers.Number | range | enum.Enum | PurePath | np.dtype | None
_TIMES = datetime.date | datetime.timedelta
# Their objects, such as a spline or a frozen distribution, are defined by their public attributes.
_TRANSPARENT = ("numpy", "scipy", "types", "argparse")


def is_library(module: str | None) -> bool:
    """Say whether a module comes with Python or was installed, rather than being the user's."""
    package = (module or "").partition(".")[0]
    if package == "__main__":
        return False
    if package in sys.stdlib_module_names or package in ("pytensor", "pymc", "leapjet"):
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)


def state_of(value: object) -> dict[str, object]:
    """Give an object's attributes, or those that its `__getstate__` picks."""
    try:
        state = value.__getstate__()
    except Exception:
        state = getattr(value, "__dict__", None)
    if isinstance(state, dict):
        return {str(name): part for name, part in state.items()}
    return {"state": state}


def contents(start: NamedValue) -> Iterator[tuple[str, bytes]]:
    """Yield the content of all that a named value leads to, each with the name that leads there."""
    waiting = deque([start])
    seen: dict[int, object] = {}
    while waiting:
        name, value = waiting.popleft()
        if (content := _content(value)) is not None:
            yield name, content
        elif id(value) not in seen:
            # Equal tuples may or may not be one object, and cannot hold themselves.
            if not isinstance(value, tuple | frozenset):
                seen[id(value)] = value
            inner = _inner(name, value)
            count = sum(key == name for key, _ in inner)
            yield name, f"{type(value).__name__} of {count}".encode()
            waiting.extend(inner)


def _content(value: object) -> bytes | None:
    """Give the bytes of a value that leads to no other, or else None."""
    if isinstance(value, _PLAIN | _TIMES):
        return repr(value).encode()
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return f"{value.dtype} {value.shape}".encode() + value.tobytes()
    if isinstance(value, Variable):
        return identity.graph_digest([value]).encode()
    if scipy.sparse.issparse(value):
        return identity.digest(value).encode()
    if isinstance(value, ModuleType | np.ufunc):
        return value.__name__.encode()
    if isinstance(value, type) and is_library(value.__module__):
        return value.__qualname__.encode()
    return None


def _inner(name: str, value: object) -> list[NamedValue]:
    if isinstance(value, FunctionType):
        return _of_function(name, value)
    if isinstance(value, type):
        return _of_class(name, value)
    if (members := _members(value)) is not None:
        return [(name, member) for member in members]
    module = type(value).__module__
    if not is_library(module):
        attributes = sorted(state_of(value).items())
        return [(name, type(value)), *((f"{name}.{key}", part) for key, part in attributes)]
    if module.partition(".")[0] in _TRANSPARENT:
        attributes = sorted(getattr(value, "__dict__", {}).items())
        return [(name, part) for key, part in attributes if not key.startswith("_")]
    return []


def _members(value: object) -> Sequence[object] | None:
    """List what a container or a wrapper holds, or give None for any other object."""
    match value:
        case list() | tuple() | deque():
            return list(value)
        case set() | frozenset():
            return sorted(value, key=_order)
        case dict():
            return sorted(value.copy().items(), key=lambda item: _order(item[0]))
        case slice():
            return [value.start, value.stop, value.step]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        case MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case property():
            return [value.fget]
        case functools.cached_property():
            return [value.func]
        case Function():
            return [output.variable for output in value.maker.outputs]
        case np.ndarray():
            return [value.tolist()]
    if not is_library(type(value).__module__):
        return None
    if hasattr(type(value), "__array__"):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return [np.asarray(value)]
    return [value.__wrapped__] if hasattr(value, "__wrapped__") else None


def _order(key: object) -> str:
    return re.sub(r" at 0x\w+", "", repr(key))


def _of_class(name: str, kind: type) -> list[NamedValue]:
    parts: list[NamedValue] = []
    for base in kind.__mro__:
        if is_library(base.__module__):
            continue
        for key, member in sorted(vars(base).items()):
            is_bookkeeping = key.startswith("__") and not isinstance(member, FunctionType)
            if not is_bookkeeping and key != "__getstate__":
                parts.append((f"{name}.{key}", member))
    return parts


def _of_function(name: str, function: FunctionType) -> list[NamedValue]:
    code = function.__code__
    parts: list[NamedValue] = [(name, code.co_name)]
    used: dict[str, object] = {}
    for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            used[key] = cell.cell_contents
    if is_library(function.__globals__.get("__name__")):
        # A library's decorator holds the user's function in its closure.
        return parts + [(name, value) for value in used.values() if callable(value)]
    used |= _globals(code, function.__globals__)
    parts += [(name, code), (name, function.__defaults__), (name, function.__kwdefaults__)]
    return parts + [(f"{name}.{key}", value) for key, value in used.items()]


def _globals(code: CodeType, scope: Mapping[str, object]) -> dict[str, object]:
    """Find the global variables that the code reads, and what it reads from the user's modules."""
    found: dict[str, object] = {}
    name = ""
    for instruction in dis.get_instructions(code):
        last, key = found.get(name), instruction.argval
        if instruction.opname == "LOAD_GLOBAL" and key in scope:
            name = key
            found[name] = scope[key]
        elif instruction.opname == "LOAD_ATTR" and _is_own_module(last):
            name = f"{name}.{key}"
            found[name] = getattr(last, key, None)
        else:
            name = ""
        if isinstance(key, CodeType):
            found |= _globals(key, scope)
    return found


def _is_own_module(value: object) -> bool:
    return isinstance(value, ModuleType) and not is_library(value.__name__)
