"""Each function gives the log CDF and log survival of one distribution, for valid parameters.

F is the CDF and S = 1 - F. Parameters are in PyMC's order; a probability is given as its logit.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from leapjet.numerics.special import standard_tails as standard
from leapjet.numerics.special.exponential import log1mexp
from leapjet.numerics.special.standard_tails import LINEAR, LOG_2, ROOT_HALF, LogTails, from_one

type Family = Callable[..., LogTails]


def _positive(x: Array, tails: LogTails) -> LogTails:
    return tails.bounded(x <= 0, x == np.inf)


def _real(x: Array, tails: LogTails) -> LogTails:
    return tails.bounded(x == -np.inf, x == np.inf)


def _log_ratio(x: Array, scale: Array) -> Array:
    return jnp.log(x) - jnp.log(scale)


def uniform(x: Array, lower: Array, upper: Array) -> LogTails:
    """Give the tails from F = (x - lower) / (upper - lower)."""
    tails = LogTails(_log_ratio(x - lower, upper - lower), _log_ratio(upper - x, upper - lower))
    return tails.bounded((x <= lower) & (x < upper), x >= upper)


def triangular(x: Array, lower: Array, peak: Array, upper: Array) -> LogTails:
    """The tail between x and the end e on its side is (x - e)^2 / (|peak - e| (upper - lower))."""
    left = x <= peak
    gap = jnp.where(left, x - lower, upper - x)
    side = jnp.where(left, peak - lower, upper - peak)
    tails = from_one(_log_ratio(gap, side) + _log_ratio(gap, upper - lower), left)
    return tails.bounded(x <= lower, x >= upper)


def normal(x: Array, mu: Array, sigma: Array) -> LogTails:
    """Give the tails of the standard normal at (x - mu) / sigma."""
    return standard.normal((x - mu) / sigma)


def half_normal(x: Array, loc: Array, sigma: Array) -> LogTails:
    """Give the tails of the standard half normal at (x - loc) / sigma."""
    return _positive(x - loc, standard.half_normal(_log_ratio(x - loc, sigma)))


def log_normal(x: Array, mu: Array, sigma: Array) -> LogTails:
    """Give the tails of the normal at log x."""
    return _positive(x, normal(jnp.log(x), mu, sigma))


def moyal(x: Array, mu: Array, sigma: Array) -> LogTails:
    """Give the tails from those of exp((mu - x) / (2 sigma)), which is half normal."""
    return standard.half_normal(0.5 * (mu - x) / sigma).swapped()


def wald(x: Array, mu: Array, lam: Array, shift: Array) -> LogTails:
    """Give the tails from the one that lies away from the mean.

    F and S are exp(-u^2) (erfcx(-+u) +- erfcx(v)) / 2, where u, v = sqrt(lam / 2x) (x / mu -+ 1).
    """
    x = x - shift
    root = jnp.exp(0.5 * _log_ratio(lam, 2 * x))
    u = root * (x - mu) / mu
    lower = jnp.log(standard.erfcx(-u) + standard.erfcx(u + 2 * root))
    upper = standard.log_erfcx_drop(u, 2 * root)
    return _positive(x, from_one(jnp.where(u < 0, lower, upper) - u * u - LOG_2, u < 0))


def ex_gaussian(x: Array, mu: Array, sigma: Array, nu: Array) -> LogTails:
    """Give the tails from F = Phi(z) - exp(k^2 / 2 - kz) Phi(z - k).

    Here z = (x - mu) / sigma and k = sigma / nu.
    """
    z, k = (x - mu) / sigma, sigma / nu
    lower = standard.log_erfcx_drop(-ROOT_HALF * z, ROOT_HALF * k) - 0.5 * z * z - LOG_2
    upper = jnp.logaddexp(standard.normal(z).upper, _tilted_normal(z, k))
    return _real(x, from_one(jnp.where(z < 0, lower, upper), z < 0))


def ex_gaussian_density(x: Array, mu: Array, sigma: Array, nu: Array) -> Array:
    """Give the log density of the sum of a normal and an exponential variable."""
    return _tilted_normal((x - mu) / sigma, sigma / nu) - jnp.log(nu)


def _tilted_normal(z: Array, k: Array) -> Array:
    """Give the log of exp(k^2 / 2 - kz) Phi(z - k), in which nothing cancels as k grows."""
    scaled = 0.5 * standard.erfcx(ROOT_HALF * jnp.where(z < k, k - z, z - k))
    rest = jnp.where(z < k, scaled, 1 - scaled * jnp.exp(-0.5 * (z - k) ** 2))
    return jnp.log(rest) + jnp.where(z < k, -0.5 * z * z, k * (0.5 * k - z))


def logistic(x: Array, mu: Array, scale: Array) -> LogTails:
    """Give the tails of the standard logistic at (x - mu) / scale."""
    return standard.logistic((x - mu) / scale)


def laplace(x: Array, mu: Array, scale: Array) -> LogTails:
    """Give the tails of the standard Laplace at (x - mu) / scale."""
    return standard.laplace((x - mu) / scale)


def cauchy(x: Array, loc: Array, scale: Array) -> LogTails:
    """Give the tails of the standard Cauchy at (x - loc) / scale."""
    return standard.cauchy((x - loc) / scale)


def half_cauchy(x: Array, scale: Array) -> LogTails:
    """Give the tails of the standard half Cauchy at x / scale."""
    return _positive(x, standard.half_cauchy(_log_ratio(x, scale)))


def exponential(x: Array, scale: Array) -> LogTails:
    """Give the tails from S = exp(-x / scale)."""
    return _positive(x, standard.exponential(_log_ratio(x, scale)))


def weibull(x: Array, shape: Array, scale: Array) -> LogTails:
    """Give the tails from S = exp(-(x / scale)^shape)."""
    return _positive(x, standard.exponential(shape * _log_ratio(x, scale)))


def gumbel(x: Array, mu: Array, scale: Array) -> LogTails:
    """Give the tails from F = exp(-exp(-(x - mu) / scale))."""
    return standard.exponential((mu - x) / scale).swapped()


def pareto(x: Array, shape: Array, least: Array) -> LogTails:
    """Give the tails from S = (least / x)^shape."""
    return _positive(x - least, from_one(-shape * jnp.log1p((x - least) / least), False))


def kumaraswamy(x: Array, a: Array, b: Array) -> LogTails:
    """Give the tails from S = (1 - x^a)^b."""
    log_power = a * jnp.log(x)
    log_rate = jnp.where(log_power < LINEAR, log_power, jnp.log(-log1mexp(log_power)))
    return standard.exponential(jnp.log(b) + log_rate).bounded(x <= 0, x >= 1)


def gamma(x: Array, shape: Array, scale: Array) -> LogTails:
    """Give the tails of the standard gamma at x / scale."""
    return _positive(x, standard.gamma(shape, _log_ratio(x, scale)))


def inverse_gamma(x: Array, shape: Array, scale: Array) -> LogTails:
    """Give the tails from those of scale / x, which is a standard gamma variable."""
    return _positive(x, standard.gamma(shape, _log_ratio(scale, x)).swapped())


def beta(x: Array, a: Array, b: Array) -> LogTails:
    """Give the tails from F = I(x; a, b), the regularised incomplete beta function."""
    return standard.beta(a, b, jnp.log(x) - jnp.log1p(-x)).bounded(x <= 0, x >= 1)


def skew_student_t(x: Array, a: Array, b: Array, mu: Array, sigma: Array) -> LogTails:
    """Give the tails from those of a Beta(a, b) variable.

    Its logit is 2 arcsinh(t), where t = (x - mu) / (sigma sqrt(a + b)).
    """
    t = (x - mu) / (sigma * jnp.sqrt(a + b))
    # The slope of arcsinh itself squares t, which may overflow.
    far = jnp.sign(t) * (jnp.log(jnp.abs(t)) + LOG_2)
    return standard.beta(a, b, 2 * jnp.where(jnp.abs(t) > 1e9, far, jnp.arcsinh(t)))


def student_t(x: Array, nu: Array, mu: Array, sigma: Array) -> LogTails:
    """Give the tails of the skew t whose two shapes are nu / 2."""
    return skew_student_t(x, 0.5 * nu, 0.5 * nu, mu, sigma)


def bernoulli(x: Array, logit: Array) -> LogTails:
    """Give the tails from S(0) = p."""
    return standard.logistic(-logit).bounded(x < 0, x >= 1)


def binomial(x: Array, n: Array, logit: Array) -> LogTails:
    """Give the tails from S(k) = I(p; k + 1, n - k), the regularised incomplete beta function."""
    k = jnp.floor(x)
    return standard.beta(k + 1, n - k, logit).swapped().bounded(k < 0, k >= n)


def negative_binomial(x: Array, n: Array, logit: Array) -> LogTails:
    """Give the tails from F(k) = I(p; n, k + 1), the regularised incomplete beta function."""
    count = jnp.floor(x) + 1
    return _positive(count, standard.beta(n, count, logit))


def poisson(x: Array, mu: Array) -> LogTails:
    """Give the tails from S(k) = P(k + 1, mu), the regularised incomplete gamma function."""
    count = jnp.floor(x) + 1
    return _positive(count, standard.gamma(count, jnp.log(mu)).swapped())


def geometric(x: Array, logit: Array) -> LogTails:
    """Give the tails from S(k) = (1 - p)^k."""
    k = jnp.floor(x)
    log_rate = jnp.where(logit < LINEAR, logit, jnp.log(-standard.logistic(logit).upper))
    return _positive(k, standard.exponential(jnp.log(k) + log_rate))


def discrete_weibull(x: Array, q: Array, shape: Array) -> LogTails:
    """Give the tails from S(k) = q^((k + 1)^shape)."""
    count = jnp.floor(x) + 1
    return _positive(count, standard.exponential(shape * jnp.log(count) + jnp.log(-jnp.log(q))))


def discrete_uniform(x: Array, lower: Array, upper: Array) -> LogTails:
    """Give the tails of a uniform in which each count takes up an interval of length 1."""
    return uniform(jnp.floor(x) + 1, lower, upper + 1)
