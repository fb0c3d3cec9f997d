"""For each family of priors, a normal one that resembles it on the unconstrained scale."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import pytensor.tensor as pt
from pymc.distributions import continuous, multivariate, timeseries, transforms
from pymc.logprob.transforms import LogOddsTransform, LogTransform, SimplexTransform
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random import basic

type Form = Literal["independent", "rows", "series"]


class Normal(NamedTuple):
    """A normal prior. But for the factor of rows, each array broadcasts to the value variable."""

    location: Variable
    scale: Variable
    """For rows, the lower triangular factor of each, with the axis of the block last."""
    form: Form = "independent"
    axis: int = -1
    coefficient: Variable | None = None
    """For a series, the weight of the step before."""
    initial: "Normal | None" = None
    """For a series, the prior of its first `initial_steps`."""
    initial_steps: int = 0


def prior_of(rv: Variable, transform: object = None) -> Normal | None:
    """Read the prior of a random variable that is sampled under `transform`, if it is known."""
    op, node = rv.owner.op, rv.owner
    for family, (expected, read) in _FAMILIES.items():
        if issubclass(type(op), family) and type(transform) is (expected or type(None)):
            return read(rv, *op.dist_params(node))
    return None


def padded(part: Variable, ndim: int) -> Variable:
    """Give an array leading axes of length 1, up to `ndim` in all."""
    return pt.atleast_Nd(part, n=ndim)


def _located(rv: Variable, location: Variable, scale: Variable, *shape: Variable) -> Normal:
    return Normal(padded(location, rv.ndim), padded(scale, rv.ndim))


def _student(rv: Variable, nu: Variable, location: Variable, scale: Variable) -> Normal:
    return _located(rv, location, scale)


def _beta(rv: Variable, alpha: Variable, beta: Variable) -> Normal:
    return _located(rv, pt.log(alpha / beta), pt.sqrt(1 / alpha + 1 / beta))


def _gamma(rv: Variable, alpha: Variable, scale: Variable) -> Normal:
    return _located(rv, pt.log(alpha * scale), alpha**-0.5)


def _inverse_gamma(rv: Variable, alpha: Variable, scale: Variable) -> Normal:
    return _located(rv, pt.log(scale / alpha), alpha**-0.5)


def _dirichlet(rv: Variable, alpha: Variable) -> Normal:
    logs = pt.log(alpha)
    return _located(rv, (logs - logs.mean(-1, keepdims=True))[..., :-1], alpha[..., :-1] ** -0.5)


def _zero_sum(rv: Variable, scale: Variable, lengths: Variable) -> Normal:
    return _located(rv, pt.zeros(()), scale)


def _multivariate(rv: Variable, *parameters: Variable) -> Normal:
    *_, mean, covariance = parameters
    return Normal(padded(mean, rv.ndim), pt.linalg.cholesky(covariance), "rows")


def _entrywise(rv: Variable) -> Normal | None:
    """Read a prior as if its entries were independent."""
    prior = prior_of(rv)
    if prior is None or prior.form != "rows":
        return prior if prior and prior.form == "independent" else None
    return _located(rv, prior.location, pt.sqrt((prior.scale**2).sum(axis=-1)))


def _random_walk(rv: Variable, first: Variable, step: Variable, steps: Variable) -> Normal | None:
    axis = -rv.owner.op.ndim_supp
    priors = [_entrywise(part) for part in (first, step)]
    # PyMC lays out both with time first.
    moved = [Normal(*(pt.moveaxis(part, 0, axis) for part in p[:2])) for p in priors if p]
    if len(moved) < 2:
        return None
    return Normal(*moved[1][:2], "series", axis, padded(pt.ones(()), rv.ndim), moved[0], 1)


def _autoregression(
    rv: Variable, rho: Variable, scale: Variable, first: Variable, steps: Variable
) -> Normal | None:
    """One of a higher order is read as one of the first order with the same persistence."""
    op, initial = rv.owner.op, _entrywise(first)
    if initial is None:
        return None
    drift = rho[..., 0] if op.constant_term else pt.zeros(())
    coefficient = rho[..., int(op.constant_term) :].sum(axis=-1)
    if op.ar_order > 1:
        coefficient = pt.clip(coefficient, -1, 1)
    drift, scale, coefficient = (padded(p[..., None], rv.ndim) for p in (drift, scale, coefficient))
    return Normal(drift, scale, "series", -1, coefficient, initial, op.ar_order)


def _diffusion(
    rv: Variable, first: Variable, steps: Variable, *parameters: Variable
) -> Normal | None:
    """The drift is read as the line through its values at 0 and 1, and the volatility as fixed."""
    op, initial = rv.owner.op, _entrywise(first)
    state = pt.tensor(shape=(1,) * first.ndim)
    rate, volatility = map(pt.as_tensor, op.sde_fn(state, *parameters))
    if initial is None or state in set(ancestors([volatility])):
        return None
    rate, ahead = (
        graph_replace(rate, {state: pt.full(state.type.shape, at, state.dtype)}, strict=False)
        for at in (0.0, 1.0)
    )
    parts = (
        op.dt * rate,
        op.dt**0.5 * volatility,
        pt.clip(1 + op.dt * (ahead - rate), -1, 1),
        *initial[:2],
    )
    drift, scale, coefficient, *own = (padded(part[..., None], rv.ndim) for part in parts)
    return Normal(drift, scale, "series", -1, coefficient, Normal(*own), 1)


def _conditional_autoregression(
    rv: Variable, mean: Variable, weights: Variable, alpha: Variable, tau: Variable, _: Variable
) -> Normal:
    return _located(rv, mean, tau[..., None] ** -0.5)


def _intrinsic_autoregression(
    rv: Variable, weights: Variable, scale: Variable, _: Variable
) -> Normal:
    return _located(rv, pt.zeros(()), scale[..., None])


_LOCATION_SCALE = (
    basic.NormalRV,
    basic.CauchyRV,
    basic.GumbelRV,
    basic.LaplaceRV,
    basic.LogisticRV,
    continuous.MoyalRV,
    continuous.SkewNormalRV,
)
_FAMILIES: dict[type | tuple[type, ...], tuple[type | None, Callable[..., Normal | None]]] = {
    _LOCATION_SCALE: (None, _located),
    basic.StudentTRV: (None, _student),
    basic.LogNormalRV: (LogTransform, _located),
    basic.BetaRV: (LogOddsTransform, _beta),
    basic.GammaRV: (LogTransform, _gamma),
    basic.InvGammaRV: (LogTransform, _inverse_gamma),
    basic.DirichletRV: (SimplexTransform, _dirichlet),
    multivariate.ZeroSumNormalRV: (transforms.ZeroSumTransform, _zero_sum),
    (basic.MvNormalRV, multivariate.MvStudentTRV): (None, _multivariate),
    timeseries.RandomWalkRV: (None, _random_walk),
    multivariate.CARRV: (None, _conditional_autoregression),
    multivariate.ICARRV: (None, _intrinsic_autoregression),
    timeseries.EulerMaruyamaRV: (None, _diffusion),
    timeseries.AutoRegressiveRV: (None, _autoregression),
}
