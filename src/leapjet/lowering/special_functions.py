"""List the JAX function of each special function that PyTensor and PyMC have a scalar Op for."""

from collections.abc import Callable

from jax import Array, lax
from pymc.distributions import dist_math
from pytensor.scalar import math as ops

from leapjet.numerics.special import (
    bessel,
    error,
    exponential,
    gamma,
    hypergeometric,
    incomplete_beta,
    incomplete_gamma,
    modified_bessel,
)

FUNCTIONS: dict[type, Callable[..., Array]] = {
    ops.Erf: lax.erf,
    ops.Erfc: error.erfc,
    ops.Erfcx: error.erfcx,
    ops.Erfinv: error.erfinv,
    ops.Erfcinv: error.erfcinv,
    ops.NdtriExp: error.ndtri_exp,
    ops.Owens_t: error.owens_t,
    ops.Log1mexp: exponential.log1mexp,
    ops.Gamma: gamma.gamma,
    ops.GammaLn: gamma.gammaln,
    ops.Psi: gamma.digamma,
    ops.TriGamma: gamma.trigamma,
    ops.PolyGamma: gamma.polygamma,
    ops.GammaInc: incomplete_gamma.gammainc,
    ops.GammaIncC: incomplete_gamma.gammaincc,
    ops.GammaIncInv: incomplete_gamma.gammaincinv,
    ops.GammaIncCInv: incomplete_gamma.gammainccinv,
    ops.BetaInc: incomplete_beta.betainc,
    ops.BetaIncInv: incomplete_beta.betaincinv,
    ops.Hyp2F1: hypergeometric.hyp2f1,
    ops.Jv: bessel.jv,
    ops.J0: bessel.j0,
    ops.J1: bessel.j1,
    ops.I0: modified_bessel.i0,
    ops.I1: modified_bessel.i1,
    ops.Ive: modified_bessel.ive,
    ops.Kve: modified_bessel.kve,
    dist_math.I0e: lax.bessel_i0e,
    dist_math.I1e: lax.bessel_i1e,
}
