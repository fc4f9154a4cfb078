"""Reads a class's or a function's code as Python has loaded it, whatever its file says by now."""

import dis
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from xxhash import xxh3_64_hexdigest

_NOT_USERS = ("fastgcil", "torch", "torchvision", "builtins", "abc", "typing")
# These instructions depend on a file's layout and imports, and compute nothing.
_PADDING = ("NOP", "EXTENDED_ARG", "PUSH_NULL")
_CLASS_NOTES = ("__doc__", "__firstlineno__", "__qualname__")
_HANDWRITTEN_IN_DATACLASSES = ("__post_init__", "__call__")


def is_users(value: Any) -> bool:
    """Tell whether this is a class or function from outside fastgcil, PyTorch and Python's core."""
    if not isinstance(value, type | FunctionType):
        return False
    return str(value.__module__).split(".")[0] not in _NOT_USERS


def functions(kind: type) -> Iterator[tuple[str, FunctionType]]:
    """Yield the functions written in a class's own body, by name, from under any decorators."""
    for name, member in sorted(vars(kind).items()):
        generated = is_dataclass(kind) and name not in _HANDWRITTEN_IN_DATACLASSES
        if name.startswith("__annotate") or (name.startswith("__") and generated):
            continue
        for holder in ("fget", "func", "__func__"):
            member = getattr(member, holder, member)
        yield from ((name, function) for function in _with_wrapped(member))


def names_in(function: FunctionType) -> set[str]:
    """Return the attributes and globals that a function's code mentions."""
    return {name for code in _with_nested(function.__code__) for name in code.co_names}


def looks_up_members(function: FunctionType) -> bool:
    """Tell whether a method has `getattr(self, ...)` or `vars(self)`, which reach any member."""
    for code in _with_nested(function.__code__):
        loaded = [op.argval for op in dis.get_instructions(code) if "LOAD" in op.opname]
        if any(a in ("getattr", "vars") and "self" in str(b) for a, b in pairwise(loaded)):
            return True
    return False


def digest(values: Iterable[type | FunctionType]) -> str:
    """Hash the bytecode of functions, and of classes with their user-written base classes.

    Comments, docstrings, line numbers and file names don't count, nor does anything that the code
    calls. The digest holds for one version of Python only.
    """
    named: list[tuple[str, FunctionType]] = []
    for value in values:
        if isinstance(value, type):
            named += [pair for kind in filter(is_users, value.__mro__) for pair in functions(kind)]
        else:
            named += [("", function) for function in _with_wrapped(value)]
    listing = [
        (name, _instructions(function.__code__)) for name, function in named if is_users(function)
    ]
    return xxh3_64_hexdigest(ascii(listing).encode())


def _with_wrapped(value: Any) -> Iterator[FunctionType]:
    if isinstance(value, FunctionType):
        yield value
    if callable(value) and hasattr(value, "__wrapped__"):
        yield from _with_wrapped(value.__wrapped__)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    kept: list[dis.Instruction] = []
    for op in dis.get_instructions(code):
        if op.opname == "STORE_NAME" and op.argval in _CLASS_NOTES:
            kept.pop()  # The instruction before it loads the note.
        elif op.opname not in _PADDING:
            kept.append(op)
    offsets = [op.offset for op in kept]

    def argument(op: dis.Instruction) -> Any:
        value = code.co_consts[op.arg or 0] if op.opname == "KW_NAMES" else op.argval
        if op.opcode in dis.hasjrel:
            return bisect_left(offsets, value)
        if isinstance(value, CodeType):
            return _instructions(value)
        # The order of a set of strings differs from one process to the next.
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    return [(op.opname, argument(op)) for op in kept]
