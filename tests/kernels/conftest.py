import pytest

from tests.kernels.backends import backend_device, triton_device  # noqa: F401


@pytest.fixture(autouse=True)
def _private_tuning_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PRECISION_KIT_CACHE_DIR", str(tmp_path / "cache"))
