"""This is what leapjet relies on in SciPy beyond its public interface."""

from scipy.interpolate import PPoly, UnivariateSpline


def as_polynomials(spline: UnivariateSpline) -> PPoly:
    """Convert a spline to piecewise polynomials, from its knots, coefficients and degree."""
    return PPoly.from_spline(spline._eval_args)
