import os
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import fastk as fk
from fastk.runtime.threads import insisting

for name in fk.__all__:  # Tests go through the registries, which are full only once all modules are imported.
    getattr(fk, name)

# No deadline, because the first example of a new type compiles.
settings.register_profile(
    "fastk", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("fastk")


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name, so that a test sees the same data alone and in the suite."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def threads():
    """`set_num_threads`, for this test only."""
    yield fk.set_num_threads
    fk.set_num_threads(None)


@pytest.fixture(autouse=True, scope="session")
def _threads_never_rest():
    """Tests keep the machine busy, where large calls would otherwise back off to one thread."""
    with insisting():
        yield


def pytest_configure(config):
    """Neither the profile nor the code cache is the developer's own."""
    os.environ["FASTK_PROFILE"] = str(Path(__file__).with_name("no_profile.json"))
    os.environ["FASTK_CACHE_DIR"] = str(config.rootpath / ".pytest_cache" / "code")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a `sampled(count)` test's quick cases, all but so many become `full`. Each case compiles code of its own."""
    cases = defaultdict(list)
    for item in items:
        if (marker := item.get_closest_marker("sampled")) and not item.get_closest_marker("full"):
            cases[item.function, *marker.args].append(item)
    for (_, count), own in cases.items():
        for item in sorted(own, key=lambda item: zlib.crc32(item.name.encode()))[count:]:
            item.add_marker(pytest.mark.full)
