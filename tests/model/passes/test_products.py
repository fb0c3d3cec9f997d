"""The gradient of a cumulative product, against the product rule."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from tests import oracle


def test_the_gradient_is_exact_with_no_zero_one_or_two():
    x = np.array([[2, -3, 0.5, 4], [2, 0, 0.5, 4], [0, -3, 0, 4]])
    weights = np.arange(1.0, 5)
    with pm.Model() as model:
        pm.Potential("total", (pt.cumprod(pm.Flat("x", shape=x.shape), axis=1) * weights).sum())
    logp, gradient = oracle.target_of(model).logdensity_and_grad(x.ravel())
    expected = [
        sum(weights[last] * np.delete(row[: last + 1], i).prod() for last in range(i, 4))
        for row in x
        for i in range(4)
    ]
    assert logp == (x.cumprod(axis=1) * weights).sum()
    np.testing.assert_allclose(gradient, expected)
