import pytest

from tests.integrations.runs import forget_accelerate


@pytest.fixture(autouse=True)
def _no_accelerate_state_of_other_tests():
    forget_accelerate()
    yield
    forget_accelerate()
