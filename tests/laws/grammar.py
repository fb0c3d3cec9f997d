"""Small models, written by Hypothesis from priors, hierarchies, links, likelihoods and wrappers.

Every model is valid, and its data lie in its support. So its log density is finite, however far
into a tail the predictor or the shape takes it.
"""

from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from hypothesis import strategies as st
from pytensor.graph.replace import graph_replace

LINKS = {"logit": pm.math.invlogit, "probit": pm.math.invprobit}
# From the predictor, a shape and a link.
POSITIVE = {
    "Normal": lambda eta, shape, _: pm.Normal.dist(eta, 0.7),
    "StudentT": lambda eta, shape, _: pm.StudentT.dist(shape, mu=eta, sigma=0.7),
    "Logistic": lambda eta, shape, _: pm.Logistic.dist(eta, 0.3),
    "ExGaussian": lambda eta, shape, _: pm.ExGaussian.dist(eta, 0.7, nu=1 / shape),
    "LogNormal": lambda eta, shape, _: pm.LogNormal.dist(eta, 0.7),
    "Weibull": lambda eta, shape, _: pm.Weibull.dist(2.0, pt.exp(eta / 4)),
    "Gamma": lambda eta, shape, _: pm.Gamma.dist(2 + pt.log1p(shape), pt.exp(eta / 4)),
    "Exponential": lambda eta, shape, _: pm.Exponential.dist(pt.exp(eta / 3)),
}
COUNTS = {
    "Poisson": lambda eta, shape, _: pm.Poisson.dist(pt.exp(eta / 3)),
    "NegativeBinomial": lambda eta, shape, _: pm.NegativeBinomial.dist(pt.exp(eta / 3), shape),
    "Binomial": lambda eta, shape, link: pm.Binomial.dist(9, link(eta)),
    "BetaBinomial": lambda eta, shape, _: pm.BetaBinomial.dist(shape * pt.exp(eta / 9), shape, 9),
}
CHOICES = {
    "Bernoulli": lambda eta, shape, link: pm.Bernoulli.dist(link(eta)),
    "detection": lambda eta, shape, link: pm.Bernoulli.dist(link(eta) * link(pt.log(shape))),
    "OrderedProbit": lambda eta, shape, _: pm.OrderedProbit.dist(eta, np.array([-1.0, 0.5])),
    "OrderedLogistic": lambda eta, shape, _: pm.OrderedLogistic.dist(eta, np.array([-1.0, 0.5])),
}
FAMILIES = POSITIVE | COUNTS | CHOICES
# From a function that makes the distribution. The data run from 2 to 6.
WRAPPERS = {
    "plain": lambda make: make(),
    "truncated below": lambda make: pm.Truncated.dist(make(), lower=1.5),
    "truncated above": lambda make: pm.Truncated.dist(make(), upper=6.5),
    "truncated": lambda make: pm.Truncated.dist(make(), lower=1.5, upper=7),
    "censored": lambda make: pm.Censored.dist(make(), lower=2, upper=6),
    "mixture": lambda make: pm.Mixture.dist([0.3, 0.7], [make(), make(shift=2.0)]),
}


class Spec(NamedTuple):
    """All that a model is made from. `reach` is the size of the predictor."""

    family: str
    wrapper: str
    link: str
    prior: str
    effects: str
    reach: float
    log_shape: float
    in_data: bool
    seed: int

    def arrays(self, rows=6):
        rng = np.random.default_rng(self.seed)
        x = self.reach * rng.uniform(-1, 1, rows)
        if self.family in CHOICES:
            return x, rng.integers(3 if "Ordered" in self.family else 2, size=rows)
        y = np.r_[2, 6, rng.uniform(2, 6, rows - 2)]
        return x, y.round().astype(int) if self.family in COUNTS else y

    def dist(self, eta, shape):
        def make(shift=0.0):
            return FAMILIES[self.family](eta + shift if shift else eta, shape, LINKS[self.link])

        return WRAPPERS[self.wrapper](make)

    def logp(self, eta, shape, y):
        """PyMC would copy any unknown that it met while deriving a density."""
        inputs = {eta.type(): eta, shape.type(): shape}
        return graph_replace(pm.logp(self.dist(*inputs), y), inputs, strict=False)

    def priors(self, x):
        """Add the unknowns to the model, and give the predictor and the shape."""
        x = pm.Data("x", x) if self.in_data else pt.as_tensor(x)
        if self.prior == "positive":
            slope = pm.Gamma("slope", 2, 2)
        else:
            slope = pm.StudentT("slope", nu=4, mu=1, sigma=0.5)
        eta, groups = slope * x, np.arange(x.type.shape[0] or len(x.get_value())) % 3
        if self.effects == "centred":
            eta += pm.Normal("effects", 0, pm.LogNormal("spread", 0, 0.3), shape=3)[groups]
        elif self.effects == "offsets":
            eta += (pm.LogNormal("spread", 0, 0.3) * pm.Normal("effects", shape=3))[groups]
        elif self.effects == "process":
            kernel = pm.gp.cov.Matern32(1, pm.LogNormal("spread", 0, 0.3))
            root = pt.linalg.cholesky(kernel(1.7e9 + np.arange(3.0)[:, None]))
            eta += (root @ pm.Normal("effects", shape=3))[groups]
        return eta, pt.exp(pm.Normal("log_shape", self.log_shape, 0.5))

    def model(self, x=None, y=None):
        x, y = self.arrays() if x is None else (x, y)
        with pm.Model() as model:
            eta, shape = self.priors(x)
            model.register_rv(self.dist(eta, shape), "y", observed=y)
            pm.Deterministic("terms", self.logp(eta, shape, y))
        return model

    def values(self):
        """A value of each unknown on its own scale, and the point that stands for them."""
        rng = np.random.default_rng(self.seed + 1)
        values = {"slope": rng.uniform(0.8, 1.2), "log_shape": self.log_shape + rng.normal()}
        if self.effects != "none":
            values |= {"spread": rng.uniform(0.5, 2), "effects": rng.normal(size=3)}
        logged = {"spread", *["slope"] * (self.prior == "positive")}
        point = {
            f"{name}_log__" if name in logged else name: np.log(v) if name in logged else v
            for name, v in values.items()
        }
        return values, {name: np.asarray(value, float) for name, value in point.items()}


@st.composite
def specs(draw, reaches=(1.0, 14.0, 25.0), log_shapes=(1.0, 12.0, 24.0, 42.0)):
    family = draw(st.sampled_from(list(FAMILIES)))
    # PyMC's CDF of a BetaBinomial takes one value at a time.
    wrappers = ["plain", "mixture"] if family == "BetaBinomial" else WRAPPERS
    return Spec(
        family,
        "plain" if family in CHOICES else draw(st.sampled_from(list(wrappers))),
        draw(st.sampled_from(list(LINKS))),
        draw(st.sampled_from(["positive", "real"])),
        draw(st.sampled_from(["none", "centred", "offsets", "process"])),
        draw(st.sampled_from(reaches)),
        draw(st.sampled_from(log_shapes)),
        draw(st.booleans()),
        draw(st.integers(0, 2**16)),
    )
