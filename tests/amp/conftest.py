import pytest

from precision_kit import amp


@pytest.fixture(autouse=True)
def _fresh_amp_state():
    yield
    amp._amp_state.__init__()
