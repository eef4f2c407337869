import pytest

from precision_kit import amp
from tests.compat.isolation import stand_ins_removed_afterwards


@pytest.fixture
def isolated():
    with stand_ins_removed_afterwards():
        yield


@pytest.fixture(autouse=True)
def _fresh_amp_state():
    yield
    amp._amp_state.__init__()
