import pytest

from fastk.checkpoints import weights


@pytest.fixture
def small_slabs(monkeypatch):
    """So that small tensors, too, are converted in several slabs."""
    monkeypatch.setattr(weights, "SLAB", 3000)
