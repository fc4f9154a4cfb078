"""A user's own classes and functions: loading them from a file, and telling when they change."""

import ast
import inspect
import sys
import sysconfig
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from xxhash import xxh3_64_hexdigest

from fastgcil.engine.blame import blaming
from fastgcil.engine.errors import InputError

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_NEVER = ("fastgcil", "torch", "torchvision", "builtins", "abc", "typing")


def load_file(path: Path) -> ModuleType:
    """Run a file once, as a module that can import its neighbours."""
    path = path.expanduser().resolve()
    name = f"_user_{xxh3_64_hexdigest(bytes(path))}"
    if name not in sys.modules:
        if not path.is_file():
            raise InputError(f"{path} doesn't exist.")
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        sys.path.append(str(path.parent))
        # From the source: cached bytecode misses an edit within the second of the last one.
        try:
            with blaming(str(path)):
                exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except InputError:
            del sys.modules[name]
            raise
    return sys.modules[name]


def is_users(value: Any) -> bool:
    return isinstance(value, type | FunctionType) and value.__module__.split(".")[0] not in _NEVER


def digest(value: type | FunctionType) -> str:
    """Of its code, and the user's functions and values that it names. Comments don't count."""
    return xxh3_64_hexdigest("\n".join(_texts(value, set())).encode())


def _texts(value: Any, done: set[int]) -> Iterator[str]:
    if id(value) in done:
        return
    done.add(id(value))
    if isinstance(value, type):
        for each in filter(is_users, value.__mro__):
            settings = getattr(each, "__dataclass_fields__", {})
            for name, member in vars(each).items():
                inner = getattr(member, "fget", None) or getattr(member, "__func__", member)
                written = (
                    isinstance(inner, FunctionType)
                    and inspect.unwrap(inner).__code__.co_filename != "<string>"
                    and inner.__module__ != "dataclasses"
                )
                if written:
                    yield from _texts(inner, done)
                elif name not in settings and not name.startswith(("__", "_abc")):
                    yield from _named(name, inner, done)
        return
    function = inspect.unwrap(value)
    yield _source(function)
    codes = list(_nested(function.__code__))
    names = sorted({name for code in codes for name in code.co_names})
    scope = {name: function.__globals__[name] for name in names if name in function.__globals__}
    scope |= inspect.getclosurevars(function).nonlocals
    scope["defaults"] = function.__defaults__, function.__kwdefaults__
    for name, found in scope.items():
        inside = vars(found) if isinstance(found, ModuleType) and _is_local(found) else {}
        for part, member in [(name, found), *((n, inside[n]) for n in names if n in inside)]:
            if part != "__class__":
                yield from _named(part, member, done)


def _named(name: str, value: Any, done: set[int]) -> Iterator[str]:
    if isinstance(value, int | float | str | None):
        yield f"{name} = {value!r}"
    elif is_users(value) and _is_local(sys.modules.get(value.__module__)):
        yield from _texts(value, done)
    elif isinstance(value, type | FunctionType | BuiltinFunctionType):
        yield f"{name} = {value.__name__}"
    elif hasattr(value, "tolist") and not isinstance(value, ModuleType):
        yield f"{name} = {xxh3_64_hexdigest(repr(value.tolist()).encode())}"
    elif (parts := _parts(value)) is not None and id(value) not in done:
        done.add(id(value))
        for key, part in parts:
            yield from _named(f"{name} {key}", part, done)
        done.remove(id(value))


def _parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Of a value that holds settings. Anything else, such as a logger or a file, has none."""
    if isinstance(value, partial):
        return enumerate((value.func, value.args, value.keywords))
    if isinstance(value, tuple | list | set | frozenset):
        return enumerate(value if isinstance(value, tuple | list) else sorted(value, key=repr))
    if isinstance(value, dict):
        return value.items()
    kind = type(value)
    own = is_users(kind) and _is_local(sys.modules.get(kind.__module__))
    if (
        own
        or isinstance(value, Namespace | SimpleNamespace)
        or hasattr(kind, "state_dict")
        or is_dataclass(value)
    ):
        return [("kind", kind), *getattr(value, "__dict__", {}).items()]
    return None


def _is_local(module: ModuleType | None) -> bool:
    """Whether it is no installed library's."""
    if module is None or module.__name__ == "__main__":
        return True
    return not (getattr(module, "__file__", None) or _LIBRARIES[0]).startswith(_LIBRARIES)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _source(function: FunctionType) -> str:
    """Bytecode differs between Pythons, so it stands in only for code typed at a prompt."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        constants = [c for code in _nested(function.__code__) for c in code.co_consts]
        plain = [c for c in constants if isinstance(c, int | float | str | tuple)]
        return repr([plain, [(code.co_code, code.co_names) for code in _nested(function.__code__)]])
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.unparse(tree)
