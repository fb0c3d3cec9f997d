import os

import jax
import pytest
from hypothesis import settings

from leapjet.backend import executables
from leapjet.lowering import reuse

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """The tests leave the user's cache of executables alone, unless one is chosen."""
    os.environ.setdefault("LEAPJET_CACHE", str(tmp_path_factory.mktemp("executables")))


@pytest.fixture(autouse=True)
def own_memory(monkeypatch):
    """No test finds the programs or the graphs of an earlier test's models in memory."""
    monkeypatch.setattr(executables, "_recent", {})
    monkeypatch.setattr(reuse, "_remembered", {})


@pytest.fixture
def reasons(caplog):
    """What leapjet logs of the shortcuts that it gives up."""
    caplog.set_level("INFO", "leapjet")
    return caplog
