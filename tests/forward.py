"""PyMC's forward calls as the reference, and a test of whether two sets of draws are alike."""

import numpy as np
import xarray as xr
from scipy import stats

from tests.oracle import QUICK

REFERENCE = {"compile_kwargs": {"mode": QUICK}}
# The suite makes some ten thousand of these comparisons, and all are to pass by a wide margin.
SIGNIFICANCE = 1e-6


def as_fit(prior, draws=slice(None)):
    """A result whose posterior holds the prior's draws."""
    data = {name: prior[name].dataset for name in prior.children if name.endswith("_data")}
    return xr.DataTree.from_dict({"posterior": prior["prior"].dataset.isel(draw=draws), **data})


def assert_same_layout(ours, theirs):
    """The same groups, variables, dims, coords, shapes and dtypes."""
    if isinstance(theirs, xr.DataTree):
        assert set(ours.children) == set(theirs.children)
        for name in theirs.children:
            assert_same_layout(ours[name].to_dataset(), theirs[name].to_dataset())
        return
    assert set(ours.data_vars) == set(theirs.data_vars)
    xr.testing.assert_equal(ours.coords.to_dataset(), theirs.coords.to_dataset())
    for name, expected in theirs.data_vars.items():
        found = ours[name]
        assert (found.dims, found.shape, found.dtype) == (
            expected.dims,
            expected.shape,
            expected.dtype,
        ), name


def _rows(draws):
    values = np.asarray(draws, float).reshape(draws.shape[0] * draws.shape[1], -1)
    # What is constant but for rounding, like a correlation's diagonal, must count as tied.
    return np.arcsinh(np.nan_to_num(values, nan=-1e300)).round(9)


def assert_same_distribution(ours, theirs, label=""):
    """Of some entries alone, and of the entries' mean rank, spread and link to their neighbour."""
    ours, theirs = _rows(ours), _rows(theirs)
    if ours.shape[1] == 0:
        return
    both = np.concatenate([ours, theirs])
    ranks = stats.rankdata(both, axis=0) / len(both) - 0.5
    entries = np.unique(np.linspace(0, both.shape[1] - 1, 4).astype(int))
    summaries = [
        *both[:, entries].T,
        ranks.mean(axis=1),
        (ranks**2).mean(axis=1),
        (ranks * np.roll(ranks, 1, axis=1)).mean(axis=1),
    ]
    for number, summary in enumerate(summaries):
        test = stats.ks_2samp(summary[: len(ours)], summary[len(ours) :], method="asymp")
        assert test.pvalue > SIGNIFICANCE, (label, number, test.statistic)
