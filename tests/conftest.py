import itertools
import os
from collections import defaultdict

import jax
import numpy as np
import pytensor.tensor as pt
import pytest
from cachetools import LRUCache
from hypothesis import settings
from pymc.distributions import multivariate

from leapjet.backend import cache
from leapjet.lowering import reuse
from leapjet.target import fusion
from tests.oracle import IS_OLD

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

jax.config.update("jax_num_cpu_devices", 4)


def lkj_constant(eta, n):
    """From Lewandowski, Kurowicka and Joe (2009), theorem 5."""
    k = pt.arange(1, n).astype("float64")
    shapes = eta + (n - 1 - k) / 2
    return -(
        (2 * eta - 2 + n - k) * (n - k) * np.log(2) + (n - k) * pt.special.betaln(shapes, shapes)
    ).sum()


# PyMC 6.3 has this with the wrong sign. leapjet does not use it, but PyMC as an oracle does.
if IS_OLD:
    multivariate._lkj_normalizing_constant = lkj_constant


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leave the cases between those of `quick_every` to `make test-all`."""
    counts = defaultdict(itertools.count)
    for item in items:
        mark = item.get_closest_marker("quick_every")
        is_thinned = mark and not item.get_closest_marker("exhaustive")
        if is_thinned and next(counts[item.function]) % mark.args[0]:
            item.add_marker("exhaustive")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """The tests leave the user's cache of executables alone, unless one is chosen."""
    os.environ.setdefault("LEAPJET_CACHE", str(tmp_path_factory.mktemp("executables")))


@pytest.fixture(autouse=True)
def own_memory(monkeypatch):
    """No test finds the programs or the graphs of an earlier test's models in memory."""
    monkeypatch.setattr(cache, "_recent", LRUCache(cache.KEPT_PROGRAMS))
    fusion._planned.cache_clear()
    monkeypatch.setattr(reuse, "_remembered", reuse._new_cache())


@pytest.fixture
def reasons(caplog):
    """What leapjet logs of the shortcuts that it gives up."""
    caplog.set_level("INFO", "leapjet")
    return caplog
