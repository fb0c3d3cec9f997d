"""Sufficient statistics change no density or gradient, whatever the types and shapes of data."""

from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.traversal import toposort

from leapjet.model.passes.least_squares import summarised
from tests.model.passes.host import as_lowered, evaluated, with_gradient

ROWS, GROUPS = 240, 3
INTEGERS = [f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "float32", "float64"]


class Regression:
    """Makes the data and the unknowns of one model, from Hypothesis's choices."""

    def __init__(self, draw):
        self.draw, self.point, self.rng = draw, {}, np.random.default_rng(0)
        dtype = self.choose(INTEGERS)
        lowest = 0 if dtype.startswith("u") else -GROUPS
        # One group may have no rows.
        index = self.rng.integers(lowest, self.choose([GROUPS, GROUPS - 1]), ROWS)
        self.index = self.held(index.astype(dtype))

    def choose(self, options):
        return self.draw(st.sampled_from(options))

    def held(self, values):
        declared = [1 if n == 1 else None for n in values.shape]
        return self.choose([pt.constant, partial(pytensor.shared, shape=declared)])(values)

    def data(self, *shape):
        """Entries are large enough that their products and sums overflow their own type."""
        dtype = np.dtype(self.choose(DTYPES))
        if dtype.kind == "f":
            return self.held(self.rng.uniform(-300, 300, shape).astype(dtype))
        top = 1 if dtype.kind == "b" else min(np.iinfo(dtype).max, 2**40)
        low = -top - 1 if dtype.kind == "i" else 0
        return self.held(self.rng.integers(low, top + 1, shape).astype(dtype))

    def unknown(self, *shape, dtype="float64"):
        declared = self.choose([shape, [1 if n == 1 else None for n in shape]])
        variable = pt.tensor(dtype=dtype, shape=declared)
        self.point[variable] = self.rng.uniform(1, 3, shape).astype(dtype)
        return variable

    def effect(self):
        data, unknown, index = self.data, self.unknown, self.index
        width, rows = self.choose([1, 2, 6]), self.choose([ROWS, ROWS, 1])
        forms = [
            lambda: data(ROWS, width) @ unknown(width),
            lambda: unknown(width) @ data(width, ROWS),
            lambda: (data(ROWS, width) * unknown(width)).sum(1),
            lambda: (data(ROWS, width) * unknown(GROUPS, width)[index]).sum(1),
            lambda: (data(1, width) * unknown(GROUPS, width)[index]).sum(1),
            lambda: unknown(GROUPS, width)[index, -1] * data(ROWS),
            lambda: unknown(self.choose([GROUPS, GROUPS + 2]))[index],
            lambda: unknown() * data(ROWS) * data(ROWS),
            lambda: unknown() * (data(ROWS) * data(ROWS)),
            lambda: unknown(1) * data(ROWS) / (abs(data(ROWS)) + 0.5),
            lambda: unknown(GROUPS, dtype="int8")[index] * data(ROWS),
            lambda: unknown(dtype="uint8") * data(ROWS),
            lambda: data(rows),
        ]
        return self.choose(forms)()

    def density(self):
        mean = self.unknown()
        for _ in range(self.choose([1, 2, 3])):
            mean = self.choose([pt.add, pt.sub])(mean, self.effect())
        scale = self.unknown()
        by_row = -0.5 * ((self.data(ROWS) - mean) / scale) ** 2 - pt.log(scale)
        return (by_row - self.choose([lambda: 0, lambda: self.data(ROWS)])()).sum()


def summary_of(logp, point):
    def shapes(variables):
        return [tuple(shape) for shape in evaluated([v.shape for v in variables], point)]

    return summarised(logp, point.keys(), shapes)


@pytest.mark.parametrize(
    ("examples", "evaluate"),
    [(50, evaluated), pytest.param(60, as_lowered, marks=pytest.mark.exhaustive)],
)
def test_random_linear_and_grouped_models_keep_their_density_and_gradient(examples, evaluate):
    rewritten = []

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(st.data())
    def compare(choices):
        model = Regression(choices.draw)
        plain = rewrite_pregrad(model.density())
        summary = summary_of(plain, model.point)
        rewritten.append(summary is not None)
        if summary is None:
            return
        logp, *slopes = evaluate(with_gradient(summary, model.point), model.point)
        expected, *right = evaluate(with_gradient(plain, model.point), model.point)
        np.testing.assert_allclose(logp, expected, rtol=1e-10)
        # A slope that cancels is compared on the scale of the density.
        for slope, wanted in zip(slopes, right, strict=True):
            np.testing.assert_allclose(slope, wanted, 1e-9, 1e-12 * abs(expected))

    compare()
    assert np.mean(rewritten) > 0.5


def test_the_graph_does_not_grow_with_the_width_of_a_grouped_design():
    def size(width):
        rng, weights = np.random.default_rng(0), pt.matrix(shape=(GROUPS, width))
        mean = (rng.normal(size=(2000, width)) * weights[rng.integers(GROUPS, size=2000)]).sum(1)
        logp = rewrite_pregrad(((rng.normal(size=2000) - mean) ** 2).sum())
        return len([*toposort([summary_of(logp, {weights: np.ones((GROUPS, width))})])])

    assert size(100) == size(10)
