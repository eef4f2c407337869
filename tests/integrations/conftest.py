import gc

import pytest

from tests.integrations.runs import forget_accelerate


@pytest.fixture(autouse=True)
def _no_accelerate_state_of_other_tests():
    forget_accelerate()
    yield
    forget_accelerate()


@pytest.fixture(autouse=True, scope="module")
def _quick_garbage_collection():
    """The frameworks call `gc.collect` in each run, which would walk all that has been imported."""
    gc.freeze()
    yield
    gc.unfreeze()
