"""Each map against the closed form of a normal prior times a normal site."""

from functools import partial

import jax
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from leapjet.inference.reparameterization.maps import Independent, Rows, Series


def curvatures(rng, size):
    roots = rng.normal(size=(2, size, size - 1))
    return roots @ roots.mT


def independent(rng):
    location, scale, a = rng.normal(size=5), rng.normal(size=5), rng.exponential(size=5)
    return Independent(location, scale), a, location, np.diag(scale), np.diag(a)


def rows(rng, size, diagonal=False):
    location, scale = rng.normal(size=(2, size)), rng.uniform(0.5, 2, (2, size))
    factor = np.tril(rng.normal(size=(2, size, size)), -1) * (not diagonal)
    factor, a = factor + scale[..., None] * np.eye(size), curvatures(rng, size)
    prior = Rows(location, scale, None if diagonal else factor)
    return prior, a, location, scipy.linalg.block_diag(*factor), scipy.linalg.block_diag(*a)


def series(rng):
    drift, scale, a = rng.normal(size=7), rng.uniform(0.1, 2, 7), rng.exponential(size=7)
    coefficient = np.r_[0, rng.uniform(-1, 1.2, 6)]
    spread = np.linalg.inv(np.eye(7) - np.diag(coefficient[1:], -1))
    return Series(drift, scale, coefficient), a, spread @ drift, spread * scale, np.diag(a)


FORMS = {
    "independent": independent,
    "small rows": partial(rows, size=3),
    "large rows": partial(rows, size=6),
    "dense": partial(rows, size=6, diagonal=True),
    "series": series,
    "parallel series": series,
}


@partial(jax.jit, static_argnums=0)
def everything(form, prior, a, b, u):
    if isinstance(prior, Series):
        prior = prior._replace(parallel=form == "parallel series")
    x, z, log_jacobian = prior.mapped(a, b, u)
    derivative = jax.jacfwd(lambda u: prior.mapped(a, b, u).x)(u).reshape(u.size, u.size)
    others = prior.coordinate(a, b, x, z), prior.value(z), prior.noise(x), prior.gradient(u)
    return x, z, log_jacobian, derivative, *others


@pytest.mark.parametrize("form", FORMS)
@given(seed=st.integers(0, 2**16))
def test_a_standard_normal_is_mapped_to_the_prior_times_the_site(form, seed):
    rng = np.random.default_rng(seed)
    prior, a, mean, factor, curvature = FORMS[form](rng)
    b, u = rng.normal(size=(2, *mean.shape))
    with jax.enable_x64(True):
        found = jax.device_get(everything(form, prior, a, b, u))
    x, z, log_jacobian, derivative, (back, log_jacobian_back), value, noise, gradient = found
    inverse = np.linalg.inv(factor)
    covariance = np.linalg.inv(inverse.T @ inverse + curvature)
    centre = covariance @ (inverse.T @ inverse @ mean.ravel() + b.ravel())
    close = partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-7)
    close(derivative @ derivative.T, covariance)
    close(x.ravel(), centre + derivative @ u.ravel())
    close(z.ravel(), inverse @ (x - mean).ravel())
    close([log_jacobian, log_jacobian_back], np.linalg.slogdet(inverse @ derivative)[1])
    close([back, value, noise], [u, x, z])
    close(gradient.ravel(), inverse.T @ u.ravel())


@pytest.mark.parametrize("form", FORMS)
def test_a_scale_of_zero_leaves_the_noise_as_the_coordinate(form):
    rng = np.random.default_rng(0)
    prior, a, mean, *_ = FORMS[form](rng)
    zeros = {
        n: 0 * v for n, v in prior._asdict().items() if n in ("scale", "factor") and v is not None
    }
    b, u = rng.normal(size=(2, *mean.shape))
    with jax.enable_x64(True):
        x, z, log_jacobian, *_ = jax.device_get(everything(form, prior._replace(**zeros), a, b, u))
    np.testing.assert_allclose([x, z], [mean, u], atol=1e-12)
    assert log_jacobian == 0
