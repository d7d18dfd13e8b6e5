"""These tests are for an environment with a current torch and no torch_xla: `make test-torch`."""

import importlib.util

import pytest


@pytest.fixture(autouse=True)
def without_torch_xla():
    if importlib.util.find_spec("torch_xla"):
        pytest.skip("needs an environment without torch_xla")
