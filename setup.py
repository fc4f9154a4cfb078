"""Lists the packages by name, so that a checkout without its symbolic links fails to build."""

from setuptools import setup

ENGINE = [
    "cli",
    "data",
    "data.readers",
    "data.sources",
    "methods",
    "models",
    "report",
    "sweep",
    "train",
]

setup(
    package_dir={"": "src"},
    packages=[
        "fastgcil",
        "fastgcil.kernels",
        "fastgcil.engine",
        *(f"fastgcil.engine.{name}" for name in ENGINE),
    ],
    package_data={"fastgcil": ["py.typed"]},
)
