"""Each form of scan, and its gradient."""

from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from tests.oracle import assert_lowers

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=7), RNG.normal(size=(3, 3)) / 2
scan = partial(pytensor.scan, return_updates=False)


def counting(x, w):
    def step(i, total, x):
        return i + 1, total * w[0, 0] + x[i : i + 2].prod()

    return scan(
        step, outputs_info=[pt.constant(0, dtype="int64"), x[0]], non_sequences=x, n_steps=5
    )[1]


def filling(x, w):
    def step(t, buffer):
        return buffer[t].set(pt.tanh(buffer[:t] @ x[:t][::-1]) + w[0, 0])

    return scan(step, pt.arange(1, 7), x)[-1]


def second_derivative(x, w):
    last = scan(lambda a, s: pt.sin(a * s) + w[0, 0], x, x[0])[-1]
    return pytensor.grad(last, x)


CASES = {
    "map": lambda x, w: scan(lambda a: [a * w, pt.exp(a)], x),
    "sequence_taps": lambda x, w: scan(lambda a, b, c: a * b - c, {"input": x, "taps": [-2, 0, 1]}),
    "output_taps": lambda x, w: scan(
        lambda a, old, new: pt.tanh(w @ new) + a * old, x, {"initial": w, "taps": [-3, -1]}
    ),
    "backwards": lambda x, w: scan(lambda a, s: pt.cos(s) * a, x, w[0], go_backwards=True),
    "last_rows_only": lambda x, w: scan(lambda a, s: pt.tanh(s @ w) + a, x, w[0])[-2:],
    "one_step": lambda x, w: scan(lambda a, s: s * a, x[:1], w[0]),
    "truncated_gradient": lambda x, w: scan(
        lambda a, s: pt.sin(s) * a, x, w[0], truncate_gradient=3
    ),
    "nested": lambda x, w: scan(
        lambda a, s: scan(lambda r, u: pt.sin(r @ s + u * a), w, a), x, w[0]
    ),
    "inner_length_varies": lambda x, w: scan(
        lambda n: scan(lambda s: pt.sin(s) * w[0], None, x[:3], n_steps=n)[-1], pt.arange(1, 4)
    ),
    "moving_window": lambda x, w: scan(lambda t: x[t - 3 : t] @ w[0], pt.arange(3, 8)),
    "growing_window": lambda x, w: scan(lambda t: (x[:t] * w[0, 0]).max(), pt.arange(1, 8)),
    "clipped_window": lambda x, w: scan(
        lambda t: x[pt.maximum(t - 3, 0) : t].mean(), pt.arange(1, 8)
    ),
    "window_at_a_counter": counting,
    "filling_a_buffer": filling,
    "branch_inside": lambda x, w: scan(
        lambda a, s: pytensor.ifelse(a > 0, s * pt.sqrt(a), w @ s), x, w[0]
    ),
    "branch_guards_an_index": lambda x, w: scan(
        lambda t: pytensor.ifelse(t < 6, x[t + 1].astype("int64"), np.int64(3)) * w[0, 0],
        pt.arange(7),
    ),
    "jacobian": lambda x, w: pytensor.gradient.jacobian(pt.tanh(w @ x[:3]), x),
    "second_derivative": second_derivative,
    "batched": lambda x, w: pt.vectorize(
        lambda r: scan(lambda a, s: a * s + 1, r, x[0]), "(n)->(n)"
    )(w),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_every(3)
def test_value_and_gradient_match(name):
    assert_lowers(CASES[name], X, W)
