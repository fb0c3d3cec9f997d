"""Doses and other switches in the rates of a differential equation, beside closed forms."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, stats

import leapjet as lj
from tests.lowering.rules.test_ode import equation, solver

pytestmark = pytest.mark.filterwarnings("ignore:.*should implement `pullback`")

TIMES = np.array([3.0, 30.0, 100.0])
WIDTH, RATE = 0.01, 0.02
SCHEDULE = np.array([0.0, 12, 12 + WIDTH, 50, 50 + WIDTH])


def amounts(starts):
    """What is left at each time of doses of 1, which flow in for `WIDTH` from each start."""
    since = TIMES[:, None] - np.asarray(starts)
    return ((since > 0) * np.exp(-RATE * since)).sum(1) * np.expm1(RATE * WIDTH) / RATE / WIDTH


# From the time since the first dose to whether one flows, and when the doses start.
DOSES = {
    "between two comparisons": (lambda t: (t > 0) & (t < WIDTH), [0]),
    "within a distance": (lambda t: pt.switch(abs(t - WIDTH / 2) < WIDTH / 2, 1, 0), [0]),
    "daily": (lambda t: (t >= 0) * (t % 24 < WIDTH), [0, 24, 48, 72]),
    "from a list": (
        lambda t: ((t >= np.array([0.0, 9, 40])) & (t - np.array([0.0, 9, 40]) < WIDTH)).sum(),
        [0, 9, 40],
    ),
    "from a table": (
        lambda t: pt.constant([0, 0, 1, 0, 1, 0])[pt.searchsorted(SCHEDULE, t)],
        [12, 50],
    ),
    "at the peaks of a wave": (
        lambda t: pt.cos(2 * np.pi * (t - WIDTH / 2) / 40) > np.cos(np.pi * WIDTH / 40),
        [0, 40, 80],
    ),
}


@pytest.mark.parametrize("name", DOSES)
@pytest.mark.quick_every(3)
def test_no_dose_is_stepped_over_and_its_time_has_a_gradient(name):
    flows, starts = DOSES[name]
    op = equation(lambda y, t, p: flows(t - p[0]) / WIDTH - RATE * y[0] + 0 * p[0], TIMES)
    states, sensitivities = solver(op)([0], [7.3])
    right = amounts(7.3 + np.array(starts))
    np.testing.assert_allclose(states[:, 0], right, 1e-6, 1e-9)
    np.testing.assert_allclose(sensitivities[:, 0, 1], RATE * right, 1e-5, 1e-9)


def test_a_smooth_pulse_is_found():
    op = equation(lambda y, t, p: pt.exp(-(((t - p[0]) / 0.05) ** 2) / 2) - RATE * y[0], TIMES)
    right = (TIMES > 17) * 0.05 * np.sqrt(2 * np.pi) * np.exp(-RATE * (TIMES - 17) + 5e-7)
    np.testing.assert_allclose(solver(op)([0], [17])[0][:, 0], right, 1e-5, 1e-8)


def test_the_passes_reach_the_rates():
    op = equation(lambda y, t, p: pt.log(pm.math.invprobit(p[0] * t)) + 0 * y[0], [1.0])
    with pm.Model() as model:
        pm.Potential("area", op(y0=[0.0], theta=[pm.Flat("slope")]).sum())
    right = integrate.quad(lambda t: stats.norm.logcdf(-50 * t), 0, 1)[0]
    np.testing.assert_allclose(lj.compile(model).logp({"slope": -50.0}), right, 1e-6)
