"""Keeps the libraries offline, and starts each test with nothing compiled."""

import os

import pytest

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def pytest_collection_modifyitems(items):
    # The libraries warn of each other's deprecations.
    for item in items:
        item.add_marker(pytest.mark.filterwarnings("ignore"), append=False)
        item.add_marker(pytest.mark.filterwarnings("error:tenfuse"))


@pytest.fixture(autouse=True)
def _fresh():
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)
