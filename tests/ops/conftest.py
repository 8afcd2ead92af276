import pytest


@pytest.fixture(autouse=True)
def _poison_memory(poisoned_outputs):
    """Every op test runs with NaN in newly allocated outputs and scratch memory."""
