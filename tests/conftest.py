import importlib.util
import os
import sys

import pytest

from rknn_legalize.toolkit.runner import Toolkit


@pytest.fixture(autouse=True, scope="session")
def build_cache(tmp_path_factory):
    os.environ["RKNN_LEGALIZE_CACHE"] = str(tmp_path_factory.mktemp("builds"))


@pytest.fixture(scope="session")
def toolkit_python():
    if path := os.environ.get("RKNN_TOOLKIT_PYTHON"):
        return path
    if importlib.util.find_spec("rknn"):
        return sys.executable
    pytest.skip("rknn-toolkit2 is absent: run scripts/install-toolkit.sh, set RKNN_TOOLKIT_PYTHON")


@pytest.fixture(scope="session")
def toolkit(toolkit_python):
    with Toolkit(toolkit_python, timeout=120) as running:
        yield running
