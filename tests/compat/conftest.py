import pytest

from tests.compat.isolation import stand_ins_removed_afterwards


@pytest.fixture
def isolated():
    with stand_ins_removed_afterwards():
        yield
