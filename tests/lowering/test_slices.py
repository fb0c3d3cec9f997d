"""A function on `MODE` reduces a huge array in slices, with the same result."""

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import leapjet as lj
from leapjet.lowering import slices
from tests.oracle import QUICK

rng = np.random.default_rng(0)
X, GROUP, DRAWS = rng.normal(size=(50, 3)), rng.integers(3, size=50), rng.normal(size=(23, 3))


def checked(b):
    p = pt.sigmoid(b @ X.T)
    return pt.switch(pt.all(p < 0.99, axis=1)[:, None], pt.log(p), -np.inf).sum(axis=1)


REDUCTIONS = {
    "product": lambda b: pt.exp(b @ X.T).sum(axis=1),
    "transposed": lambda b: pt.exp(X @ b.T).max(axis=0),
    "over the draws": lambda b: pt.exp(b @ X.T).sum(axis=0),
    "groups": lambda b: pt.sin(b[:, GROUP] * b[:, 0, None]).sum(axis=1),
    "three axes": lambda b: pt.sin(b[:, None] * X).sum(axis=1),
    "checked": checked,
    "centred": lambda b: pt.sin((e := b @ X.T) - e.mean(axis=0)).sum(axis=1),
    "running": lambda b: pt.sin((b @ X.T).cumsum(axis=0)).sum(axis=1),
    "pairs": lambda b: pt.sin((e := b @ b.T) * pt.exp(e).T).sum(axis=1),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_slices_give_the_result_of_the_whole(name, monkeypatch):
    monkeypatch.setattr(slices, "LARGEST_ARRAY", 200)
    monkeypatch.setattr(slices, "SLICE_ENTRIES", 250)
    b = pt.matrix("b")
    found, expected = (
        pytensor.function([b], REDUCTIONS[name](b), mode=mode)(DRAWS) for mode in (lj.MODE, QUICK)
    )
    np.testing.assert_allclose(found, expected, 1e-9)


def test_a_density_at_many_draws_needs_no_array_of_draws_by_rows(monkeypatch):
    rooms, compile = [], jax.stages.Lowered.compile

    def record(lowered, options):
        compiled = compile(lowered, options)
        rooms.append(compiled.memory_analysis().temp_size_in_bytes)
        return compiled

    monkeypatch.setenv("LEAPJET_CACHE", "off")
    monkeypatch.setattr(jax.stages.Lowered, "compile", record)
    x, draws, b = rng.normal(size=(40_000, 3)), rng.normal(size=(1000, 3)), pt.matrix("b")
    found = pytensor.function([b], pt.sqr(b @ x.T).sum(axis=1), mode=lj.MODE)(draws)
    np.testing.assert_allclose(found, np.einsum("ij,jk,ik->i", draws, x.T @ x, draws))
    assert max(rooms) < 8 * len(x) * len(draws) / 4
