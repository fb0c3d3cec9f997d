"""No distribution on the real numbers has any density at infinity, and none gives NaN there."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import leapjet as lj

FAMILIES = {
    pm.AsymmetricLaplace: {"kappa": 2, "mu": 0, "b": 1},
    pm.Beta: {"alpha": 2, "beta": 3},
    pm.Cauchy: {"alpha": 0, "beta": 1},
    pm.ChiSquared: {"nu": 3},
    pm.ExGaussian: {"nu": 2},
    pm.Exponential: {"lam": 2},
    pm.Gamma: {"alpha": 2, "beta": 3},
    pm.Gumbel: {"mu": 0, "beta": 1},
    pm.HalfCauchy: {"beta": 1},
    pm.HalfNormal: {},
    pm.HalfStudentT: {"nu": 3},
    pm.InverseGamma: {"alpha": 2, "beta": 3},
    pm.Kumaraswamy: {"a": 2, "b": 3},
    pm.Laplace: {"mu": 0, "b": 1},
    pm.Logistic: {},
    pm.LogitNormal: {},
    pm.LogNormal: {},
    pm.Moyal: {},
    pm.Normal: {},
    pm.Pareto: {"alpha": 2, "m": 1},
    pm.Rice: {"nu": 2, "sigma": 1},
    pm.SkewNormal: {"alpha": 2},
    pm.SkewStudentT: {"a": 2, "b": 3},
    pm.StudentT: {"nu": 3},
    pm.Triangular: {},
    pm.Uniform: {},
    pm.VonMises: {},
    pm.Wald: {"mu": 1, "lam": 2},
    pm.Weibull: {"alpha": 2, "beta": 3},
}


def test_every_log_density_at_an_infinite_observation_is_minus_infinity():
    with pm.Model() as model:
        values = pm.Data("values", [-np.inf, np.inf])
    terms = [pm.logp(kind.dist(**given), values) for kind, given in FAMILIES.items()]
    with model:
        pm.Deterministic("terms", pt.stack(terms))
        drawn = lj.sample_prior_predictive(1, progressbar=False).prior["terms"].values[0, 0]
    assert [kind for kind, row in zip(FAMILIES, drawn, strict=True) if any(row != -np.inf)] == []
