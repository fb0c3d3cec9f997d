"""Random graphs over shared data of varied shapes and dtypes, against PyTensor's own evaluation."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from tests.oracle import QUICK, assert_same_function, without_compilers

# Each takes the running value, which is a matrix, a function that gives data of a shape, and the
# value's shape. Those that can grow or leave a domain are wrapped, so that rounding stays small.
STEPS = {
    "add": lambda x, data, shape: x + data(shape),
    "scale_rows": lambda x, data, shape: x * data(shape[:1])[:, None],
    "divide": lambda x, data, shape: data(()) / (1 + x**2),
    "special": lambda x, data, shape: pt.gammaln(1.5 + pt.erf(x)) + pt.softplus(x),
    "guarded_log": lambda x, data, shape: pt.switch(x > 0.123, pt.log(x), data(shape)),
    "clip": lambda x, data, shape: pt.clip(x, -0.567, 1.234),
    "transpose": lambda x, data, shape: x.T,
    "product": lambda x, data, shape: pt.sin(x @ data((shape[1], 3))),
    "reshape": lambda x, data, shape: x.reshape((data(shape[1:]).shape[0], -1)),
    "slice": lambda x, data, shape: x[pytensor.shared(shape[0] // 2) :, ::-2],
    "gather": lambda x, data, shape: x[data((4,)).astype("int64") % shape[0] - shape[0]],
    "scatter": lambda x, data, shape: x[:, data((3,)).astype("int64") % shape[1]].inc(x[:, :1]),
    "data_mask": lambda x, data, shape: x[(data(shape[:1]) > 0) | (np.arange(shape[0]) == 0)],
    "parameter_mask": lambda x, data, shape: x + pt.sqrt(x[x > 0.123]).sum() / x.size,
    "join": lambda x, data, shape: pt.concatenate([data((2, shape[1])), x]),
    "repeat": lambda x, data, shape: pt.repeat(x, (data(shape[:1]) > 0) + 1, axis=0),
    "reduce": lambda x, data, shape: x.mean(0, keepdims=True) + pt.logsumexp(x, 1, keepdims=True),
    "cumulate": lambda x, data, shape: x.cumsum(1),
    "softmax": lambda x, data, shape: pt.special.softmax(x, axis=0),
    "solve": lambda x, data, shape: pt.linalg.solve(x @ x.T + pt.eye(shape[0]), x),
    "scan": lambda x, data, shape: pytensor.scan(
        lambda row, d, state: pt.tanh(state * row) + d,
        [x, data(shape[:1])],
        x[0],
        return_updates=False,
    ),
}
DTYPES = ["float64", "float32", "int64", "int32", "int8", "uint8", "bool"]

graphs = given(
    shape=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    static=st.booleans(),
    steps=st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.sampled_from(DTYPES)), min_size=2, max_size=6
    ),
    seed=st.integers(0, 2**16),
)
UNREWRITTEN = pytensor.compile.mode.Mode(linker="py", optimizer=None)


def assert_graph_matches(shape, static, steps, seed):
    rng = np.random.default_rng(seed)
    start = rng.normal(size=shape)
    x = value = pt.tensor("x", shape=shape if static else (None, None))
    for name, dtype in steps:

        def data(shape, dtype=dtype):
            # Quarters are exact in float32, where PyTensor would otherwise round more than we do.
            entries = rng.integers(0 if dtype in ("uint8", "bool") else -8, 9, shape) / 4
            return pytensor.shared(np.asarray(entries).astype(dtype))

        value = STEPS[name](value, data, shape)
        with without_compilers():
            shape = pytensor.function([x], value, mode=UNREWRITTEN)(start).shape
    slope = pytensor.grad(pt.sin(value).sum(), x)
    try:
        with without_compilers():
            pytensor.function([x], [value, slope], mode=QUICK)(start)
    except ValueError:
        reject()  # PyTensor's own rewrites fail on some arrays of length 1.
    assert_same_function([x], [value, slope], [start], rtol=1e-6, atol=1e-8)


@settings(max_examples=15)
@graphs
def test_a_random_graph_and_its_gradient_match(shape, static, steps, seed):
    assert_graph_matches(shape, static, steps, seed)


@pytest.mark.exhaustive
@settings(max_examples=80)
@graphs
def test_many_random_graphs_match(shape, static, steps, seed):
    assert_graph_matches(shape, static, steps, seed)
