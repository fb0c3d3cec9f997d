import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leapjet.inference import estimation
from leapjet.inference.chain import STATISTICS, Record
from leapjet.inference.warmup import LP, STEP_SIZE, Warmup

WIDTHS = np.array([0.01, 1.0, 30.0])


def window_of(rng, length, chains=4):
    """Independent draws from a normal with `WIDTHS`."""
    z = rng.normal(size=(chains, length, len(WIDTHS)))
    statistics = np.zeros((chains, length, len(STATISTICS)))
    statistics[..., LP], statistics[..., STEP_SIZE] = -(z**2).sum(axis=-1) / 2, 0.9
    return Record(z * WIDTHS, -z / WIDTHS, (), statistics)


def new_warmup(tune, **more):
    return Warmup(
        np.ones((4, 3)), tune=tune, depth_limit=10, largest_rank=3, step_cost=None, **more
    )


def complete(warmup, rng):
    while warmup.window:
        warmup.learn(window_of(rng, warmup.window.length), np.full(4, 0.9))
    return warmup


@given(st.integers(0, 5000))
def test_a_warm_up_of_given_length_has_that_length(tune):
    assert complete(new_warmup(tune), np.random.default_rng(0)).draws == tune


def test_a_warm_up_ends_early_once_the_scales_are_known():
    warmup = complete(new_warmup(None), np.random.default_rng(0))
    assert warmup.draws < 200
    np.testing.assert_allclose(warmup.estimate.scales, [WIDTHS] * 4)


def test_a_distant_or_stuck_chain_does_not_spoil_the_others():
    warmup = new_warmup(None)
    record = window_of(np.random.default_rng(0), warmup.window.length)
    record.position[0] *= 1000
    record.statistics[0, :, LP] -= 1e4
    record.position[1] = 5.0
    warmup.learn(record, np.ones(4))
    assert warmup.estimate.pooled.tolist() == [False, False, True, True]
    np.testing.assert_allclose(warmup.estimate.scales[2:], [WIDTHS] * 2)


def test_an_inherited_metric_is_kept_only_while_it_serves():
    rng = np.random.default_rng(0)
    estimate = complete(new_warmup(None), rng).estimate
    assert complete(new_warmup(None, earlier=estimate), rng).draws <= 25
    wrong = complete(new_warmup(None, earlier=estimate._replace(scales=np.ones((4, 3)))), rng)
    assert wrong.draws > 50
    np.testing.assert_allclose(wrong.estimate.scales, [WIDTHS] * 4)


@given(st.integers(0, 2**16), st.integers(4, 20))
def test_the_low_rank_estimate_of_a_normal_is_exact(seed, size):
    rng = np.random.default_rng(seed)
    directions, variances = np.linalg.qr(rng.normal(size=(size, 2)))[0].T, np.array([100.0, 0.05])
    covariance = np.eye(size) + directions.T * (variances - 1) @ directions
    # Not draws of that normal: the estimate needs only their gradients.
    positions = rng.uniform(-1, 1, (60, size))
    found = estimation.low_rank(positions, -positions @ np.linalg.inv(covariance), size)
    rebuilt = np.eye(size) + found.directions.T * (found.variances - 1) @ found.directions
    np.testing.assert_allclose(rebuilt, covariance, atol=1e-3)


def finished(change, **more):
    warmup, rng, moves = new_warmup(None, **more), np.random.default_rng(0), {}
    while warmup.window:
        record = window_of(rng, warmup.window.length)
        warmup.learn(record if moves else change(record), np.full(4, 0.9))
        moves |= warmup.moves
    return warmup, moves


@pytest.mark.parametrize(("width", "expected"), [(1, {3: 0}), (1000, {})])
def test_a_chain_moves_only_if_its_region_has_no_mass(width, expected):
    def lower(record):
        """The same drop in density is a loss of mass, or is made up for by the volume."""
        record.statistics[3, :, LP] -= 3 * np.log(1000)
        record.position[3] *= width
        record.gradient[3] /= width
        return record

    assert finished(lower)[1] == expected


def test_divergences_shorten_the_step():
    def diverging(record):
        record.statistics[:, ::10, list(STATISTICS).index("diverging")] = 1
        return record

    rough, smooth = (finished(change)[0] for change in (diverging, lambda record: record))
    np.testing.assert_allclose(rough.estimate.step_sizes, 0.5 * smooth.estimate.step_sizes)


def test_divergences_on_the_way_to_the_posterior_do_not_count():
    warmup, rng = new_warmup(None), np.random.default_rng(0)
    while warmup.window:
        record = window_of(rng, warmup.window.length)
        numbers = warmup.draws + np.arange(warmup.window.length)
        record.statistics[..., LP] -= 100 * np.maximum(35 - numbers, 0)
        record.statistics[:, numbers < 50, list(STATISTICS).index("diverging")] = 1
        warmup.learn(record, np.full(4, 0.9))
    np.testing.assert_allclose(warmup.estimate.step_sizes, 0.9)
