import importlib.util
import os
import sys

import pytest

from rknn_legalize.toolkit.runner import Toolkit

# Taken away, since it would choose the release for the tests that name none.
TOOLKIT_PYTHON = os.environ.pop("RKNN_TOOLKIT_PYTHON", None) or os.environ.get("TESTED_TOOLKIT")
os.environ["TESTED_TOOLKIT"] = TOOLKIT_PYTHON or ""  # for the workers of pytest-xdist


@pytest.fixture(autouse=True, scope="session")
def build_cache(tmp_path_factory):
    os.environ["RKNN_LEGALIZE_CACHE"] = str(tmp_path_factory.mktemp("builds"))


@pytest.fixture(scope="session")
def toolkit_python():
    if TOOLKIT_PYTHON:
        return TOOLKIT_PYTHON
    if importlib.util.find_spec("rknn"):
        return sys.executable
    pytest.skip("rknn-toolkit2 is absent: run scripts/install-toolkit.sh, set RKNN_TOOLKIT_PYTHON")


@pytest.fixture(scope="session")
def toolkit(toolkit_python):
    with Toolkit(toolkit_python, timeout=120) as running:
        yield running
