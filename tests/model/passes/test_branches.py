"""Merging the sides of a switch keeps its value."""

import numpy as np
import pytensor.tensor as pt
import pytest

from leapjet.model.passes.branches import with_shared_work
from tests.model.passes.host import evaluated


@pytest.mark.parametrize("dtype", ["uint32", "uint64", "int32"])
def test_a_product_with_minus_one_does_not_become_a_negation_of_integers(dtype):
    taken, a, b = pt.vector(dtype="bool"), pt.vector(dtype=dtype), pt.vector(dtype=dtype)
    values = np.array([-(2**31), 1]).astype(dtype)
    minus = np.array([-1.0])
    switch = pt.switch(taken, pt.arctan(minus * a), pt.arctan(minus * b))
    (result,) = evaluated(
        with_shared_work([switch], [a, b]), {taken: np.array([1, 0]), a: values, b: values}
    )
    np.testing.assert_allclose(result, np.arctan(-values.astype(float)))
