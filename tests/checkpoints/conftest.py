import pytest

from fastk.checkpoints import slabs


@pytest.fixture
def small_slabs(monkeypatch):
    """So that small tensors, too, are converted in several slabs."""
    monkeypatch.setattr(slabs, "SLAB", 3000)
