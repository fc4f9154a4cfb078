"""`help()` tells a user all that is needed to call each public name."""

import inspect
import re
import tomllib

import pytest

import fastgcil as fg
from tests.helpers import ROOT


def is_ours(value):
    return getattr(value, "__module__", "").startswith("fastgcil")


def public_callables():
    for name in fg.__all__:
        value = getattr(fg, name)
        yield pytest.param(value, id=name)
        for member_name, member in inspect.getmembers(value) if inspect.isclass(value) else ():
            if not member_name.startswith("_") and inspect.isroutine(member) and is_ours(member):
                yield pytest.param(member, id=f"{name}.{member_name}")


@pytest.mark.parametrize("value", list(public_callables()))
def test_help_describes_every_parameter(value):
    text = inspect.getdoc(value)
    assert text
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return
    parameters = {name for name in inspect.signature(value).parameters if name[0] != "_"}
    described = set(re.findall(r"^ {4}\**(\w+): \S", text, re.MULTILINE))
    assert parameters - {"self"} <= described


def test_the_manual_uses_no_name_that_is_not_exported():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    used = {name for page in pages for name in re.findall(r"\bfg\.(\w+)", page.read_text("utf-8"))}
    assert used <= set(fg.__all__)


def test_every_file_states_the_same_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    cited = re.search(r"^version: (.+)", (ROOT / "CITATION.cff").read_text("utf-8"), re.MULTILINE)
    newest = re.search(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    assert fg.__version__ == project["version"] == cited[1] == newest[1]
