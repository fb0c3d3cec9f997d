"""A parameter gives the same density whether it is typed as an integer or as a float."""

import numpy as np
import pymc as pm
import pytest

import leapjet as lj

FAMILIES = [
    *(pm.HalfStudentT, pm.StudentT, pm.Normal, pm.Cauchy, pm.Gamma, pm.InverseGamma, pm.Weibull),
    *(
        pm.Laplace,
        pm.Logistic,
        pm.LogNormal,
        pm.Moyal,
        pm.Gumbel,
        pm.Wald,
        pm.Rice,
        pm.SkewStudentT,
    ),
    *(pm.Beta, pm.Kumaraswamy),
]


@pytest.mark.parametrize("kind", [int, pytest.param(np.int8, marks=pytest.mark.exhaustive)])
def test_narrow_integers_do_not_overflow(kind):
    def terms(kind):
        with pm.Model() as model:
            for family in FAMILIES:
                names = {pm.StudentT: "nu mu", pm.SkewStudentT: "a b", pm.Rice: "nu sigma"}
                names = names.get(family, "").split()
                numbers = kind(100), kind(36)
                given = ((), dict(zip(names, numbers, strict=True))) if names else (numbers, {})
                family(family.__name__, *given[0], **given[1], default_transform=None)
            pm.Uniform("Uniform", kind(-100), kind(100), default_transform=None)
        point = {value.name: 0.7 for value in model.value_vars}
        logp, slopes = lj.compile(model).logp_and_grad(point)
        return [logp, *slopes.values()]

    np.testing.assert_allclose(terms(kind), terms(np.float64), rtol=1e-7)
