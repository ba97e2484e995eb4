"""Import the fixture to use it in every test of a module."""

import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """A job collects garbage a dozen times, and walking all the imported libraries takes a quarter of a short one."""
    gc.freeze()
    yield
    gc.unfreeze()
