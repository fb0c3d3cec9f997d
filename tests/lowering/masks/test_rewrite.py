"""Lengths that depend on a parameter."""

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.scan.utils import until

import leapjet as lj
from leapjet.lowering.masks import with_fixed_shapes
from tests.oracle import assert_matches, assert_same_function, potential

START = np.array([-0.9, 0.3, 1.8, -0.2, 0.7, 1.1])
DATA = pt.as_tensor(np.linspace(0.5, 2.0, 6))
TABLE = pt.as_tensor(np.arange(18.0).reshape(6, 3) / 9)


def count(x):
    return (x > 0).sum()


MASKED = {
    "guarded_log": lambda x, s: (s * pt.log(x[x > 0])).sum(),
    "nothing_selected": lambda x, s: (s * pt.sqrt(-x[x > 50])).sum() + s,
    "moments": lambda x, s: x[x > 0].mean() + x[x > 0].std() + (s * x[x > 0]).prod(),
    "extremes": lambda x, s: x[x < 1].max() - s * x[x > 0].min() + x[x > 0].argmin(),
    "logsumexp": lambda x, s: pt.logsumexp(s * x[x > 0]) + pt.special.softmax(x[x > 0])[0],
    "products": lambda x, s: x[x > 0] @ DATA[x > 0] + pt.dot(TABLE[x > 0].T, x[x > 0]).sum(),
    "rows": lambda x, s: pt.sin(TABLE[x > 0] @ (s * x[:3])).mean(),
    "columns": lambda x, s: (s * TABLE).T[1:, x > 0].sum(0).max(),
    "matrix_mask": lambda x, s: pt.sqrt((s * TABLE - 1)[s * TABLE > 1.05]).sum(),
    "ends": lambda x, s: x[x > 0][0] * x[x > 0][-1] + pt.diff(x[x > 0])[::-1].cumsum().sum(),
    "mask_of_mask": lambda x, s: pt.log(x[x > 0][x[x > 0] < 1.2]).sum(),
    "positions": lambda x, s: (x * DATA)[pt.nonzero(x > 0)[0]].sum() * x[x > 0].size,
    "set_scalar": lambda x, s: (x[x < 0].set(s) * DATA).sum(),
    "set_vector": lambda x, s: (x[x > 0].set(pt.log(x[x > 0])) * x[x < 0].inc(s * x[x < 0])).sum(),
    "joined": lambda x, s: pt.sort(pt.concatenate([x[x > 0], s[None], -x[x < 0]]))[1],
    "sorted": lambda x, s: (s * pt.log(pt.sort(x[x > 0])).cumsum() * DATA[x > 0]).sum(),
    "own_length": lambda x, s: (
        x[x > 0] * pt.arange(x[x > 0].shape[0]) + pt.ones(x[x > 0].shape)
    ).sum(),
    "slices": lambda x, s: x[: count(x)].sum() * pt.exp(x[count(x) - 1 :]).mean(),
    "window": lambda x, s: x[count(x) // 2 : count(x) // 2 + 2] @ DATA[:2],
    "density": lambda x, s: pm.logp(pm.Gamma.dist(x[x > 0], s), DATA[x > 0]).sum(),
}


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.quick_every(3)
def test_masked_density_and_gradient_match(name):
    assert_matches(potential(MASKED[name], x=START, s=1.3))


def test_a_selected_nan_sorts_before_the_padding():
    x, keep = pt.dvector("x"), pt.dvector("keep")
    last = lj.function([x, keep], [pt.sort(x[keep > 0])[-1], pt.argsort(x[keep > 0])[-1]])
    with jax.enable_x64(True):
        value, position = jax.jit(last)(np.array([1, np.nan, 2, 3]), np.array([1.0, 1, 0, 1]))
    assert np.isnan(value) and position == 1


def halving(x, s):
    return pytensor.scan(
        lambda d, older, last, s: (
            [0.4 * last + 0.05 * s * older, d * pt.log(last)],
            until(last < 0.5),
        ),
        sequences=pt.arange(30.0),
        outputs_info=[{"initial": 3 + x[:2] ** 2, "taps": [-2, -1]}, None],
        non_sequences=s,
        return_updates=False,
    )


def walking_off_the_end(x, s):
    totals, _ = pytensor.scan(
        lambda total, i, x: ([total + x[i] ** 2, i + 1], until((total > 3) | (i >= 5))),
        outputs_info=[s, pt.constant(0, dtype="int64")],
        non_sequences=x,
        n_steps=20,
        return_updates=False,
    )
    return totals[-1]


def nested(x, s):
    def root(a):
        step = lambda r, a: ((r + a / r) / 2, until(abs(r * r - a) < 1e-3))  # noqa: E731
        return pytensor.scan(step, None, a, a, n_steps=12, return_updates=False)[-1]

    return pytensor.scan(root, 2 + s**2 * x**2, return_updates=False).sum()


STOPPING = {
    "last": lambda x, s: halving(x, s)[0][-1],
    "whole_trace": lambda x, s: halving(x, s)[0].mean() + halving(x, s)[1].sum(),
    "idle_steps_check_nothing": walking_off_the_end,
    "nested": nested,
}


@pytest.mark.parametrize("name", STOPPING)
def test_until_density_and_gradient_match(name):
    assert_matches(potential(STOPPING[name], x=START, s=1.3))


@pytest.mark.parametrize("term", [STOPPING["last"], walking_off_the_end, MASKED["guarded_log"]])
def test_a_gradient_taken_beforehand_is_lowered_too(term):
    x, s = pt.dvector("x"), pt.dscalar("s")
    assert_same_function([x, s], pytensor.grad(term(x, s), [x, s]), [START, 1.3])


def test_a_loop_without_gradient_still_stops_early():
    x = pt.dscalar("x")
    step = lambda v: (v / 2, until(v < 1))  # noqa: E731
    last = pytensor.scan(step, outputs_info=x, n_steps=10**9, return_updates=False)[-1]
    with jax.enable_x64(True):
        assert jax.jit(lj.function([x], last))(12.0) == 0.375


def test_a_mask_of_data_or_of_a_shape_is_left_alone():
    x, data = pt.dvector("x"), pytensor.shared(START)
    outputs = [x[data > 0].sum(), x[: x.shape[0] - 1].sum()]
    assert with_fixed_shapes(outputs, [x]) == outputs


def test_a_count_that_does_not_fit_the_data_is_an_error():
    compiled = lj.compile(potential(lambda x: (x[x > 0] * DATA[:4]).sum(), x=START))
    assert np.isfinite(compiled.logp({"x": START}))
    with pytest.raises(lj.LeapjetError, match="Lengths do not match"):
        compiled.logp({"x": -START})


def test_a_length_that_must_vary_is_refused_by_name():
    model = potential(lambda gain: pt.unique(gain[gain > 0]).sum().astype(int), gain=START)
    with pytest.raises(lj.LeapjetError, match="'gain'"):
        lj.compile(model).logp({"gain": START})
