import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def importable_by_scripts(isolated, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
