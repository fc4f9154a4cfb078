"""Loads a user's classes and functions from a file."""

import sys
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

from xxhash import xxh3_64_hexdigest

from fastgcil.engine.errors import InputError
from fastgcil.engine.utils.user_errors import user_errors


def load_file(path: Path) -> ModuleType:
    """Run a file once, as a module that can import its neighbours."""
    path = path.expanduser().resolve()
    name = f"_user_{xxh3_64_hexdigest(bytes(path))}"
    if name not in sys.modules:
        if not path.is_file():
            raise InputError(f"{path} doesn't exist.")
        spec = spec_from_loader(name, SourceFileLoader(name, str(path)))
        assert spec
        module = sys.modules[name] = module_from_spec(spec)
        sys.path.append(str(path.parent))
        # The source is compiled, since cached bytecode misses two edits within one second.
        try:
            with user_errors(str(path)):
                exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except InputError:
            del sys.modules[name]
            raise
    return sys.modules[name]
