"""Indexing, shapes, tables, signals and inner graphs, against PyTensor's own evaluation."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions.dist_math import SplineWrapper
from pytensor.compile.builders import OpFromGraph
from pytensor.tensor import fft
from pytensor.tensor.interpolate import interp
from scipy import interpolate

from tests.oracle import assert_lowers

RNG = np.random.default_rng(0)
X, CUBE, V, LONG = (RNG.normal(size=shape) for shape in [(4, 5), (2, 3, 4), 5, 700])
INDEX = np.array([3, -1, 0, 3])
GRID = np.linspace(-1, 1, 9)


def splines(x):
    known = interpolate.make_interp_spline(GRID, np.cos(3 * GRID))
    return [
        SplineWrapper(spline)(x)
        for spline in (
            *(interpolate.UnivariateSpline(GRID, np.exp(GRID), s=0, ext=ext) for ext in (0, 1, 3)),
            interpolate.CubicSpline(GRID, np.cos(3 * GRID), bc_type="periodic"),
            known,
        )
    ]


def composed(x, v):
    a, b = pt.vector("a"), pt.scalar("b")
    return OpFromGraph([a, b], [pt.tanh(a * b), a.sum() * b])(v, x[0, 0])


DIFFERENTIABLE = {
    "slices": (lambda x: [x[::-1, 1::2], x[-1], x[1:-1, None, 3:0:-2], x[5:]], X),
    "gathers": (lambda x, i: [x[i], x[:, i], x[i, i], x[i[:, None], i], x[1:, i[0]]], X, INDEX),
    "split_gathers": (lambda x, i: x[i % 2, :, i], CUBE, INDEX),
    "writes": (lambda x, v: [x[1].set(v), x[::2, ::-2].inc(v[:3]), x[-1, 1:].set(v[0])], X, V),
    "scatters": (lambda x, v, i: [x[i].inc(v), x[:, i[1:]].set(v[:3])], X, V, INDEX),
    "layouts": (
        lambda x: [
            pt.tile(x, (2, 1)),
            pt.repeat(x, 2, 1),
            pt.roll(x, 2, 1),
            pt.tril(x),
            pt.diag(x, 1),
        ],
        X,
    ),
    "pads": (lambda x: [pt.pad(x, 2, mode) for mode in ("edge", "wrap", "reflect", "mean")], X),
    "orders": (lambda x: [pt.sort(x, 0), x.cumprod(1), pt.median(x), x.prod(0), pt.ptp(x, 1)], X),
    "contractions": (
        lambda x, c: [pt.einsum("ij,kli->jl", x, c), pt.tensordot(c, x, 1), c @ x],
        *(X, CUBE),
    ),
    "vectorize": (lambda x: pt.vectorize(lambda r: pt.sort(r)[1:] @ r[:-1], "(n)->()")(x), X),
    "op_from_graph": (composed, X, V),
    "ifelse": (lambda v: [pytensor.ifelse(v[i] > 0, pt.log(v[i]), v.sum()) for i in range(5)], V),
    "interp": (lambda x, v: interp(x.ravel(), pt.as_tensor(GRID[::2]), v), X, V),
    "splines": (splines, X),
    "permutations": (
        lambda x: pt.permute_row_elements(x, np.array([2, 0, 1, 4, 3]), inverse=True),
        X,
    ),
    "short_convolutions": (
        lambda x, v: [pt.signal.convolve1d(x, v[:3], mode) for mode in ("full", "valid", "same")],
        *(X, V),
    ),
    "long_convolutions": (
        lambda x: [pt.signal.convolve1d(x[:40], x[40:90]), pt.signal.convolve1d(x, x[:600]) / 30],
        LONG,
    ),
    "images": (
        lambda x, c: [pt.signal.convolve2d(x, c[0], mode) for mode in ("full", "valid")],
        *(X, CUBE),
    ),
    "real_fft": (lambda x: [fft.rfft(x), fft.irfft(fft.rfft(x) ** 2, is_odd=True)], X),
}

WITHOUT_GRADIENT = {
    "searches": (
        lambda x, v: [
            pt.searchsorted(pt.sort(x), v),
            pt.searchsorted(v, v, "right", pt.argsort(v)),
        ],
        *(LONG, V),
    ),
    "choices": (
        lambda x, i: [pt.choose(i, x.T, mode="wrap"), pt.choose(abs(i) % 2, [x[:, 0], x[:, 1]])],
        *(X, INDEX),
    ),
    "flat_indices": (
        lambda x, i: [
            *pt.unravel_index(x.argmax(), x.shape, order="F"),
            pt.ravel_multi_index((i, i), x.shape, mode="clip"),
        ],
        *(X, INDEX),
    ),
    "integers": (lambda i: [i // 2, i % -3, i / 2, i.max(), (i > 0).sum(), i**2, ~i], INDEX),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.quick_every(3)
def test_value_and_gradient_match(name):
    assert_lowers(*DIFFERENTIABLE[name], rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("name", WITHOUT_GRADIENT)
def test_value_matches(name):
    assert_lowers(*WITHOUT_GRADIENT[name], gradient=False)
