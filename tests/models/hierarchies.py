"""Small hierarchies, one for each family of priors and each way to write one non-centred.

Each function adds the variable "x" to a model, given a location and a scale, and returns what the
likelihood sees. `FORMS` has the form of the map that "x" should get, or None.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

GROUP = np.arange(12) % 4
DESIGN = np.random.default_rng(0).normal(size=(12, 6))


def _factor(size):
    scales = pm.Exponential.dist(1, shape=size)
    return pm.LKJCholeskyCov("factor", n=size, eta=2, sd_dist=scales, store_in_trace=False)[0]


def _first(size=None):
    return pm.Normal.dist(1, 2, size=size)


def _nested(m, s):
    parent = pm.Normal("parent", m, s, shape=2)
    return pm.Normal("x", parent[[0, 0, 1, 1]], pm.HalfNormal("within"))


def _process(m, s):
    return pm.gp.Latent(cov_func=pm.gp.cov.Matern32(1, s)).prior("x", np.arange(6.0)[:, None])


def _noise(shape=4):
    return pm.Normal("x", shape=shape)


def _each_scales_the_other(m, s):
    return _noise() * pm.Normal("other", shape=4)


def _with_slopes(m, s, centred=True):
    level, spread = pm.Normal("x", 0, s, shape=4), pm.HalfNormal("within")
    noise = pm.Normal("slope", 0, spread if centred else 1, shape=4)
    return m + level[GROUP] + (noise if centred else spread * noise)[GROUP] * (2 + DESIGN[:, 0])


# For these the downstream terms of a normal likelihood are exactly those of some site.
NORMAL = {
    "centred": ("independent", lambda m, s: pm.Normal("x", m, s, shape=(2, 2))),
    "scalar": ("independent", lambda m, s: pm.Normal("x", m, s)),
    "beside_an_intercept": ("independent", lambda m, s: m + pm.Normal("x", 0, s, shape=4)[GROUP]),
    "nested": ("independent", _nested),
    "with_slopes": ("independent", _with_slopes),
    "with_scaled_slopes": ("independent", lambda m, s: _with_slopes(m, s, centred=False)),
    "offset": ("independent", lambda m, s: pm.Deterministic("d", m + s * _noise())[GROUP]),
    "scaled_by_row": ("independent", lambda m, s: m - _noise()[GROUP] / s),
    "transposed": ("independent", lambda m, s: _noise((2, 3)).T * pt.stack([s, 2 * s]) - m),
    "regression": ("dense", lambda m, s: DESIGN @ pm.Normal("x", m, s, shape=6)),
    "basis": ("dense", lambda m, s: m + DESIGN @ (_noise(6) * s ** np.arange(6))),
    "rows": ("rows", lambda m, s: pm.MvNormal("x", [m, 0], chol=_factor(2), shape=(3, 2))),
    "factor_first": ("rows", lambda m, s: m + pt.dot(_factor(2), _noise((2, 3))).T),
    "factor_last": ("rows", lambda m, s: (_noise((3, 2)) @ _factor(2).T + m) * s),
    "process": ("rows", _process),
    "walk": (
        "series",
        lambda m, s: m + pm.GaussianRandomWalk("x", 0.1, s, init_dist=_first(), shape=(2, 5)),
    ),
    "autoregression": (
        "series",
        lambda m, s: pm.AR("x", [m, 0.6], s, constant=True, init_dist=_first(), shape=6),
    ),
    "diffusion": (
        "series",
        lambda m, s: pm.EulerMaruyama(
            "x", 0.1, lambda x, m, s: (m - 2 * x, s), (m, s), init_dist=_first(), shape=6
        ),
    ),
    "cumulative_sum": ("series", lambda m, s: m + s * (0.2 + _noise((5, 2))).cumsum(axis=0)),
}
OTHERS = {
    "student": ("independent", lambda m, s: pm.StudentT("x", 3, mu=m, sigma=s, shape=3)),
    "laplace": ("independent", lambda m, s: pm.Laplace("x", m, s, shape=3)),
    "log_normal": ("independent", lambda m, s: pm.LogNormal("x", m, s, shape=3)),
    "beta": ("independent", lambda m, s: pm.Beta("x", 3 * s, 5 * s, shape=3)),
    "gamma": ("independent", lambda m, s: pm.Gamma("x", mu=pt.exp(m), sigma=s, shape=3)),
    "inverse_gamma": ("independent", lambda m, s: pm.InverseGamma("x", 1 + s, 2, shape=3)),
    "dirichlet": ("independent", lambda m, s: pm.Dirichlet("x", s * np.ones(3), shape=(2, 3))),
    "zero_sum": ("independent", lambda m, s: m + pm.ZeroSumNormal("x", s, shape=4)),
    "scaled_zero_sum": ("independent", lambda m, s: s * pm.ZeroSumNormal("x", shape=4)),
    "each_scales_the_other": ("independent", _each_scales_the_other),
    "car": ("independent", lambda m, s: pm.CAR("x", m * np.ones(3), 1 - np.eye(3), 0.5, s)),
    "icar": ("independent", lambda m, s: pm.ICAR("x", 1 - np.eye(3), s, zero_sum_stdev=0.5)),
    "student_rows": (
        "rows",
        lambda m, s: pm.MvStudentT("x", nu=4, mu=[m, 0], chol=_factor(2), shape=(3, 2)),
    ),
    "vector_walk": (
        "series",
        lambda m, s: pm.MvGaussianRandomWalk(
            "x",
            mu=np.zeros(2),
            chol=_factor(2),
            init_dist=pm.MvNormal.dist(np.zeros(2), np.eye(2)),
            shape=(4, 2),
        ),
    ),
    "second_order": (
        "series",
        lambda m, s: pm.AR("x", [0.5, 0.2], s, init_dist=_first(2), shape=6),
    ),
    "fixed_scale": (None, lambda m, s: pm.Normal("x", m, 2, shape=3)),
    "own_square": (None, lambda m, s: s * (x := _noise()) * x),
    "ordered": (
        None,
        lambda m, s: pm.Normal(
            "x", m, s, transform=pm.distributions.transforms.ordered, shape=2, initval=[0, 1]
        ),
    ),
    "discrete_parent": (None, lambda m, s: pm.Normal("x", pm.Bernoulli("on", 0.5), s, shape=3)),
}
FORMS = {name: form for name, (form, _) in (NORMAL | OTHERS).items()}


def build(name):
    with pm.Model() as model:
        mean = (NORMAL | OTHERS)[name][1](pm.Normal("m"), pm.LogNormal("s", 0, 0.5))
        pm.Potential("likelihood", -2 * ((mean - 0.4) ** 2).sum())
    return model
