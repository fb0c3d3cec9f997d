"""Run a law on a few generated cases in the quick tests, and on many in `make test-all`."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import HealthCheck, Phase, given, seed, settings

CASES_IN_A_BATCH = 25


def law(quick, long, **strategies):
    """Make a test of a function of generated arguments. The long run is in batches, for xdist."""

    def decorate(check):
        def test(batch):
            @seed(batch)
            @settings(
                max_examples=CASES_IN_A_BATCH if batch else quick,
                # Each case compiles, so shrinking one would take many minutes.
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(**strategies)
            def run(**arguments):
                check(**arguments)

            run()

        batches = range(1, 1 + long // CASES_IN_A_BATCH)
        slow = [pytest.param(batch, marks=pytest.mark.exhaustive) for batch in batches]
        return pytest.mark.parametrize("batch", [0, *slow])(test)

    return decorate


def trace_of(draws=1, **values):
    """A posterior that repeats one point."""
    arrays = {
        name: (
            ("chain", "draw", *(f"{name}_{axis}" for axis in range(np.ndim(value)))),
            np.broadcast_to(value, (1, draws, *np.shape(value))).astype(float),
        )
        for name, value in values.items()
    }
    coords = {"chain": [0], "draw": np.arange(draws)}
    return xr.DataTree.from_dict({"posterior": xr.Dataset(arrays, coords)})
