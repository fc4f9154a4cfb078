import pytest

from fastgcil.engine.report import build


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    """They have their own tests, and take longer than these sweeps."""
    monkeypatch.setattr(build, "draw_figures", lambda results: None)
