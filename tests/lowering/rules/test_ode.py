"""`pm.ode.DifferentialEquation` on the device, beside closed forms and SciPy."""

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py
from pytensor.raise_op import Assert
from scipy.integrate import solve_ivp

import leapjet as lj
from leapjet.errors import DataError
from tests.fitting import fit
from tests.oracle import without_compilers

pytestmark = [
    pytest.mark.filterwarnings("error:.*calls back to the host"),
    pytest.mark.filterwarnings("ignore:.*should implement `pullback`"),
]
exhaustive = pytest.mark.exhaustive


def equation(func, times, n_states=1, n_theta=1, t0=0, kind=pm.ode.DifferentialEquation):
    with without_compilers():
        return kind(func, times, n_states=n_states, n_theta=n_theta, t0=t0)


def solver(op, **options):
    """From `y0` and `theta` to the states and sensitivities, computed on the device."""
    inputs = [pt.dvector("y0"), pt.dvector("theta")]
    function = jax.jit(lj.function(inputs, list(op(*inputs, return_sens=True)), **options))

    def solve(*values):
        with jax.enable_x64(True):
            return [np.asarray(x) for x in function(*(np.array(v, float) for v in values))]

    return solve


def decay(y, t, p):
    return -p[0] * y[0]


@pytest.mark.parametrize(
    ("t0", "times"),
    [
        (1900, [1900.0, 1900.5, 1900.5, 1903]),
        pytest.param(2, [1.5, -1.0], marks=exhaustive),
        pytest.param(1, [1.0], marks=exhaustive),
    ],
)
def test_a_forced_decay_has_its_closed_form_at_any_speed(t0, times):
    """y = cos(t) + (y0 - cos(t0)) exp(-k (t - t0)), which is stiff for a large k."""
    op = equation(lambda y, t, p: -p[0] * (y[0] - pt.cos(t)) - pt.sin(t), times, t0=t0)
    solve, elapsed = solver(op), np.subtract(times, t0)
    for speed in (0.7, 300, 1e7) if times[-1] > t0 else (0.7,):
        states, sensitivities = solve([3], [speed])
        fading, gap = np.exp(-speed * elapsed), 3 - np.cos(t0)
        # The error of each step is held to 1.5e-8.
        np.testing.assert_allclose(states[:, 0], np.cos(times) + gap * fading, 1e-7, 1e-7)
        np.testing.assert_allclose(
            sensitivities[:, 0].T, [fading, -elapsed * gap * fading], 1e-7, 1e-7
        )


def robertson(y, t, p):
    slow, fast = p[0] * y[0] - p[1] * y[1] * y[2], p[2] * y[1] ** 2
    return [-slow, slow - fast, fast]


def van_der_pol(y, t, p):
    return [y[1], p[0] * (1 - y[0] ** 2) * y[1] - y[0]]


def predators(y, t, p):
    return [(p[0] - p[1] * y[1]) * y[0], (p[3] * y[0] - p[2]) * y[1]]


@pytest.mark.parametrize(
    ("func", "times", "y0", "theta"),
    [
        (robertson, [0.4, 40, 4e3, 4e5], [1, 0, 0], [0.04, 1e4, 3e7]),
        pytest.param(van_der_pol, [50.0, 100, 150, 200], [2, 0], [100], marks=exhaustive),
        pytest.param(
            predators, np.arange(1.0, 21), [30, 5], [0.6, 0.03, 0.8, 0.025], marks=exhaustive
        ),
    ],
)
def test_states_and_sensitivities_are_scipys(func, times, y0, theta):
    size, given = len(y0), np.r_[y0, theta]
    states, sensitivities = solver(equation(func, times, size, len(theta)))(y0, theta)

    # A tiny imaginary step in each input gives its derivatives without cancellation.
    def rates(t, flat):
        y = flat[:size, None] + 1e-30j * flat[size:].reshape(size, -1)
        found = np.array(func(y, t, (given[:, None] + 1e-30j * np.eye(len(given)))[size:]))
        return np.r_[found[:, 0].real, 1e30 * found.imag.ravel()]

    start = np.r_[y0, np.eye(size, len(given)).ravel()]
    exact = solve_ivp(rates, (0, times[-1]), start, "LSODA", times, rtol=1e-12, atol=1e-14).y.T
    # Errors of 1.5e-8 in each step add up, and the system magnifies them.
    np.testing.assert_allclose(states, exact[:, :size], 1e-6, 1e-8)
    np.testing.assert_allclose(sensitivities.reshape(len(times), -1), exact[:, size:], 1e-5, 1e-7)


@exhaustive
def test_a_dose_that_stops_is_followed_at_any_speed():
    times = np.array([1.0, 1.31, 4])
    solve = solver(equation(lambda y, t, p: p[0] * (pt.switch(t < 1.3, 1.0, 0.0) - y[0]), times))
    for speed in (0.5, 30, 2000):
        filled = -np.expm1(-speed * np.minimum(times, 1.3))
        exact = filled * np.exp(-speed * np.maximum(times - 1.3, 0))
        # At a jump the estimate of the error is only rough.
        np.testing.assert_allclose(solve([0], [speed])[0][:, 0], exact, atol=1e-5)


def test_a_failed_solve_is_nan():
    def func(y, t, p):
        return Assert()(p[0], p[0] > -5) * y[0] ** 2 + p[1] * pt.cos(p[1] * t)

    solve = solver(equation(func, [0.5, 2.0], n_theta=2))
    np.testing.assert_allclose(solve([1], [0.25, 0])[0][:, 0], [8 / 7, 2], 1e-7)
    explodes, refused, too_many_steps = [1, 0], [-6, 0], [0, 1e6]
    for theta in (explodes, refused, too_many_steps, [np.nan, 0], [np.inf, 0]):
        assert all(np.isnan(result).all() for result in solve([1], theta)), theta


@exhaustive
def test_known_inputs_are_solved_alike_on_the_host():
    op, scale = equation(lambda y, t, p: p[0] * y[0] ** 2, [2.0]), pt.dscalar()
    found = lj.function([scale], [scale * op([1.0], [rate]) for rate in (0.25, 1.0)])(1.0)
    np.testing.assert_allclose(np.ravel(found), [2, np.nan], 1e-7)


@exhaustive
def test_single_precision_has_a_tolerance_that_it_can_meet():
    times = np.array([1900.5, 1903])
    solve = solver(equation(decay, times, t0=1900), precision="float32")
    for speed in (0.7, 1e5):
        states = solve([3], [speed])[0]
        assert states.dtype == np.float32
        np.testing.assert_allclose(states[:, 0], 3 * np.exp(-speed * (times - 1900)), 1e-4, 1e-5)


@exhaustive
def test_a_shared_variable_in_the_system_is_read_at_each_call():
    inflow, theta = pytensor.shared(np.array(1.0)), pt.dvector()
    op = equation(lambda y, t, p: inflow * p[0] + 0 * y[0], [2.0])
    function = lj.function([theta], [op([0.0], theta), op([0.0], [1.0])])
    for value in (1.0, 4.0):
        inflow.set_value(np.array(value))
        np.testing.assert_allclose(np.ravel(function(np.array([3.0]))), [6 * value, 2 * value])


def with_a_changed_variable():
    rate = 1.0
    op = equation(lambda y, t, p: -rate * p[0] * y[0], [1.0])
    rate = 5.0
    return op


def with_its_own_solver():
    class Own(pm.ode.DifferentialEquation):
        def _simulate(self, y0, theta):
            return np.exp(-theta)[None], np.zeros((1, 1, 2))

    return equation(lambda y, t, p: p[0] * y[0], [1.0], kind=Own)


def with_a_python_op():
    one = wrap_py([pt.dscalar], [pt.dscalar])(lambda t: np.ones(()))
    return equation(lambda y, t, p: -one(t) * p[0] * y[0], [1.0])


@pytest.mark.parametrize("build", [with_a_changed_variable, with_its_own_solver, with_a_python_op])
def test_what_only_pymc_can_solve_calls_back(build):
    with pytest.warns(UserWarning, match="calls back to the host"):
        states, _ = solver(build())([1], [0.5])
    np.testing.assert_allclose(states, [[np.exp(-0.5)]], 1e-6)


def test_parameters_of_the_wrong_length_are_refused():
    with pytest.raises(DataError, match="n_theta=1"):
        solver(equation(decay, [1.0]))([1], [1, 2])


@exhaustive
@pytest.mark.parametrize("chain_method", ["parallel", "vectorized"])
def test_a_fit_rejects_the_points_at_which_the_solution_explodes(chain_method):
    """y = 1 / (1 - rate t) reaches t = 1 only if the rate is below 1."""
    op = equation(lambda y, t, p: p[0] * y[0] ** 2, [1.0])
    with pm.Model() as model:
        end = pm.Deterministic("end", op([1.0], [pm.Normal("rate")])[0, 0])
        pm.Normal("y", 1 / end, 1, observed=1)
    result = fit(model, 500, tune=200, chains=2, chain_method=chain_method)
    rate = result.posterior["rate"].values
    assert rate.max() < 1
    # The posterior is Normal(0, 0.5 ** 0.5) below 1. The tolerance is 4 Monte Carlo errors.
    assert abs(rate.mean() + 0.1126) < 0.15
    np.testing.assert_allclose(1 / result.posterior["end"], 1 - rate, atol=1e-6)
    prior = lj.sample_prior_predictive(50, model=model, random_seed=0).prior
    rate = prior["rate"].values
    assert (rate > 1).any()
    np.testing.assert_allclose(1 / prior["end"], np.where(rate < 1, 1 - rate, np.nan), atol=1e-6)
