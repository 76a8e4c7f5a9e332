import importlib.util
import os
import sys
from unittest import mock

import pytest

from rknn_legalize.toolkit.runner import Toolkit, installed_version

# Taken away, since it would choose the release for the tests that name none.
TOOLKIT_PYTHON = os.environ.pop("RKNN_TOOLKIT_PYTHON", None) or os.environ.get("TESTED_TOOLKIT")
os.environ["TESTED_TOOLKIT"] = TOOLKIT_PYTHON or ""  # for the workers of pytest-xdist


@pytest.fixture(autouse=True, scope="session")
def build_cache(tmp_path_factory):
    os.environ["RKNN_LEGALIZE_CACHE"] = str(tmp_path_factory.mktemp("builds"))


@pytest.fixture(autouse=True, scope="session")
def only_named_toolkits():
    """A toolkit in the Python that runs the tests would choose their release too."""

    def version_if_named(given):
        return installed_version(given) if given or "RKNN_TOOLKIT_PYTHON" in os.environ else None

    with mock.patch("rknn_legalize.flow.job.installed_version", version_if_named):
        yield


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
