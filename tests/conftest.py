import functools
import importlib.util
import os
import sys
from unittest import mock

import onnx
import pytest

from rknn_legalize import legalize
from rknn_legalize.emulator.sdk import Sdk
from rknn_legalize.toolkit.runner import Toolkit, installed_version
from tests.programs import options_for

# Taken away, since it would choose the release for the tests that name none.
TOOLKIT_PYTHON = os.environ.pop("RKNN_TOOLKIT_PYTHON", None) or os.environ.get("TESTED_TOOLKIT")
os.environ["TESTED_TOOLKIT"] = TOOLKIT_PYTHON or ""  # for the workers of pytest-xdist
SDK = os.environ.pop("RKNN_SDK", None) or os.environ.get("TESTED_SDK")
os.environ["TESTED_SDK"] = SDK or ""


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
def sdk_folder():
    return SDK or pytest.skip("RKNN_SDK names no copy of the SDK")


@pytest.fixture(scope="session")
def sdk(sdk_folder):
    return Sdk.at(sdk_folder)


@pytest.fixture(scope="session")
def toolkit(toolkit_python):
    """With RKNN_SDK, each of its builds for RV110x is run in the runtime library too."""
    with Toolkit(toolkit_python, timeout=120, sdk=SDK and Sdk.at(SDK)) as running:
        yield running


@pytest.fixture(scope="session")
def deployed(tmp_path_factory, toolkit_python):
    @functools.cache
    def deploy(model, platform):
        folder = tmp_path_factory.mktemp("deployed")
        onnx.save(model(), path := folder / f"{model.__name__}.onnx")
        options = options_for(model) | {"toolkit_python": toolkit_python}
        result = legalize(path, platform, deploy=folder / "board", **options)
        assert result.report.fits, result.report.errors
        return result, folder / "board"

    return deploy
