import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leapjet.inference.draws import Draws, SampleStats
from leapjet.inference.warmup import mass_matrix
from leapjet.inference.warmup.adaptation import WarmupState, WindowAdaptation
from leapjet.inference.warmup.mass_matrix import WindowDraws
from leapjet.inference.warmup.schedule import Schedule

WIDTHS = np.array([0.01, 1.0, 30.0])
ALL = frozenset(range(4))


def window_of(rng, length, widths=WIDTHS):
    """Independent draws of four chains from a normal with these widths."""
    z = rng.normal(size=(4, length, len(widths)))
    draws = Draws(z * widths, -z / widths, (), np.zeros((4, length, len(SampleStats._fields))))
    draws.stats.lp[:] = -(z**2).sum(axis=-1) / 2
    draws.stats.step_size[:] = 0.9
    return draws


def finished(tune=None, change=lambda draws, state: None, earlier=None, widths=WIDTHS, movable=ALL):
    """Run a warm-up on draws that `change` may alter in place, until a chain has been moved."""
    adaptation = WindowAdaptation(Schedule(tune, 10), len(widths), movable=movable)
    state, rng = adaptation.init(np.ones((4, len(widths))), earlier), np.random.default_rng(0)
    while state.window:
        draws = window_of(rng, state.window.length, widths)
        if not state.moved:
            change(draws, state)
        state, _ = adaptation.update(state, draws, np.full(4, 0.9))
    return state


@given(st.integers(0, 5000))
def test_a_warm_up_of_given_length_has_that_length_on_the_host_and_traced(tune):
    lengths = []
    assert finished(tune, lambda draws, _: lengths.append(draws.length)).progress.draws == tune
    assert lengths == [window.length for window in Schedule(tune, 10).windows()]


def test_a_warm_up_ends_early_once_the_scales_are_known():
    state = finished()
    assert state.progress.draws < 200
    np.testing.assert_allclose(state.parameters.scales, [WIDTHS] * 4)


def test_the_state_survives_its_form_on_disk():
    states = []
    finished(change=lambda _, state: states.append(state._replace(moved=(2,))))
    for state in states:
        np.testing.assert_equal(WarmupState.from_arrays(state.arrays()), state)


@pytest.mark.parametrize(("xp", "padding"), [(np, 0), (jnp, 7)])
def test_a_distant_or_stuck_chain_does_not_spoil_the_others(xp, padding):
    draws = window_of(np.random.default_rng(0), 10 + padding)
    draws.position[0] *= 1000
    draws.stats.lp[0] -= 1e4
    draws.position[1] = 5.0
    draws.position[:, 10:] = 1e6
    window = WindowDraws(*map(xp.asarray, (draws.position, draws.gradient, draws.stats.lp)))
    found = mass_matrix.pooled_diagonal(window, 10, xp.ones((4, 3)), xp)
    assert found.pooled.tolist() == [False, False, True, True]
    np.testing.assert_allclose(found.scales[2:], [WIDTHS] * 2, rtol=1e-5)


def test_a_constant_gradient_gives_the_scale_of_the_draws():
    draws = window_of(np.random.default_rng(0), 1000)
    window = WindowDraws(draws.position, np.full_like(draws.gradient, 0.3), draws.stats.lp)
    found = mass_matrix.pooled_diagonal(window, 1000, np.ones((4, 3)), np)
    # Four standard errors of a standard deviation from 4,000 draws.
    np.testing.assert_allclose(found.scales, [WIDTHS] * 4, rtol=0.045)


def test_an_inherited_mass_matrix_is_kept_only_while_it_serves():
    parameters = finished().parameters
    assert finished(earlier=parameters).progress.draws <= 25
    wrong = finished(earlier=parameters._replace(scales=np.ones((4, 3))))
    assert wrong.progress.draws > 50
    np.testing.assert_allclose(wrong.parameters.scales, [WIDTHS] * 4)


@given(st.integers(0, 2**16), st.integers(4, 20))
def test_the_low_rank_estimate_of_a_normal_is_exact(seed, size):
    rng = np.random.default_rng(seed)
    directions, variances = np.linalg.qr(rng.normal(size=(size, 2)))[0].T, np.array([100.0, 0.05])
    covariance = np.eye(size) + directions.T * (variances - 1) @ directions
    # Not draws of that normal: the estimate needs only their gradients.
    positions = rng.uniform(-1, 1, (60, size))
    found = mass_matrix.low_rank(positions, -positions @ np.linalg.inv(covariance), size)
    rebuilt = np.eye(size) + found.directions.T * (found.variances - 1) @ found.directions
    np.testing.assert_allclose(rebuilt, covariance, atol=1e-3)


@pytest.mark.parametrize(
    ("width", "movable", "expected"), [(1, ALL, (3,)), (1000, ALL, ()), (1, ALL - {3}, ())]
)
def test_a_chain_moves_only_if_it_may_and_its_region_has_no_mass(width, movable, expected):
    def lower(draws, _):
        """The same drop in density is a loss of mass, or is made up for by the volume."""
        draws.stats.lp[3] -= 3 * np.log(1000)
        draws.position[3] *= width
        draws.gradient[3] /= width

    assert finished(change=lower, movable=movable).moved == expected


@pytest.mark.parametrize(("caught", "expected"), [(2, (2, 3)), (3, ())])
def test_chains_move_only_to_at_least_as_many(caught, expected):
    def lower(draws, _):
        draws.stats.lp[-caught:] -= 100

    assert finished(change=lower).moved == expected


@given(st.floats(0.9, 0.9999), st.integers(5, 30), st.floats(-3, 10))
def test_no_correlation_of_the_majority_hides_the_mass_of_another_mode(rho, size, log_odds):
    root = np.linalg.cholesky((1 - rho) * np.eye(size) + rho)

    def correlate(draws, _):
        draws.position[:3] = draws.position[:3] @ root.T
        draws.gradient[:3] = draws.gradient[:3] @ np.linalg.inv(root)
        draws.stats.lp[:3] -= np.log(np.diag(root)).sum() + log_odds

    assert finished(300, correlate, widths=np.ones(size)).moved == ()


def test_divergences_lengthen_the_final_window():
    def diverge(draws, _):
        draws.stats.diverging[:, ::10] = 1

    rough, smooth = finished(change=diverge), finished()
    assert rough.progress.rough
    assert rough.progress.draws > smooth.progress.draws


def test_a_rough_posterior_keeps_the_whole_correction_only_where_it_is_normal():
    positions, noise = np.random.default_rng(0).normal(size=(2, 400, 2))
    gradients = -positions + noise * [0, 3]
    update = mass_matrix.LowRankUpdate(np.eye(2), np.array([100.0, 100.0]))
    variances = mass_matrix.tempered(positions, gradients, update).variances
    np.testing.assert_allclose(variances, [100, 10])


def test_steps_are_refined_from_the_final_window_on_unless_that_costs_too_much():
    def watch(draws, state):
        assert bool(state.parameters.halvings) == state.window.final

    def costly(draws, _):
        draws.stats.tree_depth[:], draws.stats.n_steps[:] = 3, 100

    assert finished(change=watch).parameters.halvings > 0
    assert finished(change=costly).parameters.halvings == 0


@pytest.mark.parametrize(
    ("every", "gradients", "expected"), [(5, 12, True), (40, 12, False), (1, 100, False)]
)
def test_half_steps_are_taken_if_refinement_is_frequent_and_affordable(every, gradients, expected):
    def refined(draws, _):
        draws.stats.tree_depth[:], draws.stats.n_steps[:] = 3, 7
        draws.stats.n_steps[:, ::every] = gradients

    assert finished(change=refined).parameters.alternates is expected


def test_divergences_on_the_way_to_the_posterior_do_not_count():
    def arrive(draws, state):
        numbers = state.progress.draws + np.arange(draws.length)
        draws.stats.lp[:] -= 100 * np.maximum(35 - numbers, 0)
        draws.stats.diverging[:, numbers < 50] = 1

    assert not finished(change=arrive).progress.rough


def test_a_ridge_through_all_coordinates_costs_one_direction():
    size = 200
    along = np.full(size, size**-0.5)

    def stretch(draws, _):
        draws.position[:] += 999 * (draws.position @ along)[..., None] * along
        draws.gradient[:] -= 0.999 * (draws.gradient @ along)[..., None] * along

    parameters = finished(300, stretch, widths=np.ones(size)).parameters
    assert len(parameters.low_rank.variances) == 1
    # The ridge alone would make each scale over 8.
    np.testing.assert_allclose(parameters.scales, 1, rtol=0.2)
