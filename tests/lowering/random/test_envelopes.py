"""A rejection sampler is exact only if its envelope covers the target, which draws barely test."""

import itertools

import jax
import mpmath
import numpy as np
from scipy import stats

from leapjet.lowering.random.log_concave import log_factorial_excess, propose_offset
from leapjet.lowering.random.polya_gamma import _share_of_envelope


def assert_covered(pmf, mean, variance):
    k = np.arange(len(pmf))
    reach = np.maximum(np.abs(k - mean - 0.5), np.abs(k + 0.5 - mean)) * np.sqrt(pmf / pmf.max())
    # The furthest proposal for a small `u` is the envelope's half width over `u`, rounded down.
    with jax.enable_x64():
        half_width = 1e-9 * float(propose_offset(1e-9, 1.0, -0.5, variance))
    assert reach.max() <= half_width


def test_the_ratio_of_uniforms_covers_poisson_and_binomial_counts():
    k = np.arange(200)
    for mean in np.linspace(10, 60, 77):
        assert_covered(stats.poisson.pmf(k, mean), mean, mean)
        for n in np.ceil(mean * np.array([2, 3, 20])):
            assert_covered(stats.binom.pmf(k, n, mean / n), mean, mean * (1 - mean / n))


def test_the_ratio_of_uniforms_covers_hypergeometric_counts():
    for total in (2, 3, 7, 20, 41, 1000):
        sizes = np.unique(np.geomspace(1, total // 2, 10).astype(int))
        for rare, few in itertools.combinations_with_replacement(sizes, 2):
            mean = few * rare / total
            variance = mean * (1 - rare / total) * (total - few) / (total - 1)
            pmf = stats.hypergeom.pmf(np.arange(rare + 1), total, rare, few)
            assert_covered(pmf, mean, variance)


def test_the_polya_gamma_envelope_covers_the_jumps():
    with jax.enable_x64():
        share = np.asarray(jax.jit(_share_of_envelope)(np.geomspace(1e-12, 50, 5000)))
    assert ((share >= 0) & (share <= 1)).all()


def test_log_factorial_excess_matches_mpmath():
    pairs = [(0, 0), (0, 9), (3, -3), (7, 1), (50, -9), (50, 40), (1e9, 1e5), (1e18, -3e9)]
    with mpmath.workdps(50):
        exact = [
            float(mpmath.loggamma(x + d) - mpmath.loggamma(x) - d * mpmath.log(x))
            for x, d in ((mpmath.mpf(count) + 1, d) for count, d in pairs)
        ]
    with jax.enable_x64():
        ours = log_factorial_excess(*np.array(pairs).T)
    np.testing.assert_allclose(ours, exact, rtol=0, atol=1e-12)  # Stirling's series, cut at 2e-13
