"""Generalized Class Incremental Learning (Mi et al., 2020), with the data path on the GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastgcil.engine.data.catalog import load as load
    from fastgcil.engine.data.prepare import prepare as prepare
    from fastgcil.engine.data.store import Store as Store
    from fastgcil.engine.errors import InputError as InputError
    from fastgcil.engine.herding import herd as herd
    from fastgcil.engine.loader import Loader as Loader
    from fastgcil.engine.report.build import report as report
    from fastgcil.engine.scenario import GCIL as GCIL
    from fastgcil.engine.scenario import ClassIncremental as ClassIncremental
    from fastgcil.engine.stream import Stream as Stream
    from fastgcil.engine.sweep.grid import sweep as sweep
    from fastgcil.engine.train.settings import Training as Training

__version__ = "0.1.0"

# Imported at first use, so that `--help` and reports never wait for torch.
_HOMES = {
    "ClassIncremental": "scenario",
    "GCIL": "scenario",
    "InputError": "errors",
    "Loader": "loader",
    "Store": "data.store",
    "Stream": "stream",
    "Training": "train.settings",
    "herd": "herding",
    "load": "data.catalog",
    "prepare": "data.prepare",
    "report": "report.build",
    "sweep": "sweep.grid",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastgcil' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"fastgcil.engine.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
