"""A function has the same results with fused loops as without, whatever it does with its rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import Primitive
from scipy import special

from leapjet.backend.precision import FLOAT64
from leapjet.backend.upstream import xla_ffi
from leapjet.lowering.fused import linking, native, plan, rules
from leapjet.numerics.special.gamma import gammaln
from leapjet.options.fused_loop import SHARING
from tests.lowering.fused.helpers import always_fuse, always_share, in_loops

CHECKED = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@pytest.fixture(autouse=True)
def fused(monkeypatch):
    always_fuse(monkeypatch)


def inputs(rows):
    rng = np.random.default_rng(rows)
    data = {
        "x": rng.normal(size=(rows, 3)),
        "group": rng.integers(3, size=rows),
        "wide": rng.normal(size=(3, rows)),
        "cube": rng.normal(size=(rows, 6, 3)),
        "count": np.arange(rows),
        "flag": rng.random(rows) < 0.5,
    }
    return list(data.values()), rng.normal(size=3)


def regression(data, w):
    x, group, *_ = data
    z = jnp.tanh(x @ w + w.at[group].get(**CHECKED))
    sums = z.sum(), z @ x, w.at[group].add(z, **CHECKED), x.T @ (x * z[:, None])
    return *sums, z.max(), z.min(), (z > -0.99).all(), (z > 0.99).any(), (z > 0).sum()


def rows_meet(data, w):
    z = data[0] @ w
    neighbours = jnp.diff(z), jnp.cumsum(z), z[::-1] * z, z[data[1]], z[:, None] * z
    return *neighbours, jnp.concatenate([z, w])[1:], z.at[data[1]].add(1), z * jnp.arange(len(z))


def rows_wait_for_a_sum(data, w):
    z = jnp.exp(data[0] @ w)
    checked = [jnp.where((z > bound).all(), z, -np.inf) for bound in (0, 1)]
    return z, (z / z.sum()) @ data[0], checked[0].sum(), checked[1].sum(), jnp.exp(checked[1]).sum()


def rows_change_axis(data, w):
    z = data[0] * w
    long = jnp.tile(w, len(z))
    same_length = lax.dynamic_slice_in_dim(long, data[1][0], len(z)), long[: len(z)]
    reshaped = z.reshape(3, -1).sum(axis=0), z.T.reshape(z.shape).sum(axis=1)
    return *same_length, *reshaped, z.T[1], jnp.stack([z[:, 0], z[:, 1]]).sum(axis=0) * long[2:][0]


def rows_come_last(data, w):
    z = jnp.tanh(w @ data[2] + data[0] @ w)
    return z, data[2] @ z, (data[3].T * z).sum(axis=-1), data[2] @ (z / z.sum())


def rows_have_two_axes(data, w):
    person, item = (data[0] @ w)[:, None, None], jnp.outer(jnp.arange(6.0), w)
    z = jnp.exp(data[3] * item / 9 - person)
    batched = jnp.einsum("ijk,ik->ij", z, data[0])
    return z.sum(), z.sum(0), z.sum((0, 1)), z.sum((1, 2)), z.max(2), (z > 9).any(0), batched


def work_within_a_row(data, w):
    z = jnp.concatenate([jnp.exp(data[0] * w), data[2].T], axis=1)
    left, right = lax.split(z, [2, 4], 1)
    moved = lax.dynamic_update_slice(z, left, (0, 5)), lax.dynamic_slice(z, (0, 1), (len(z), 2))
    sums = z.prod(1), z.min(1), jnp.cumsum(z, 1), lax.cumsum(z, 1, reverse=True), (z > 0).all(1)
    return *moved, *sums, right[:, ::-1], z[:, 1::2], jnp.where(data[5] ^ (z[:, 0] > 1), 1.0, w[0])


def rows_index_themselves(data, w):
    x, group, _, _, count, _ = data
    z = jnp.exp(x * w)
    own, other = z.at[count, group].get(**CHECKED), z.at[group, group].get(**CHECKED)
    return own, other, z.at[count, group].add(own, **CHECKED), own.at[count].add(other, **CHECKED)


def tables_have_windows(data, w):
    x, group, *_ = data
    table = jnp.outer(w, w + 1)
    across, down = table.at[group].get(**CHECKED) * x, table.at[:, group].get(**CHECKED) * x.T
    return table.at[group].add(across, **CHECKED), table.at[:, group].add(down, **CHECKED)


def indices_are_computed(data, w):
    z = data[0] @ w
    index = (3 * z).astype(int)
    clipped = {**CHECKED, "mode": "clip"}
    return (w.at[index].get(**clipped) * z).sum(), w.at[index].add(z, **clipped), w.at[index].add(z)


FUNCTIONS = [
    regression,
    rows_meet,
    rows_wait_for_a_sum,
    rows_change_axis,
    rows_come_last,
    rows_have_two_axes,
    work_within_a_row,
    rows_index_themselves,
    tables_have_windows,
    indices_are_computed,
]


def assert_unchanged(function, data, w):
    loops, results = in_loops(function, data, w)
    with FLOAT64.scope():
        expected = jax.jit(function)(data, w)
    for found, plain in zip(results, expected, strict=True):
        # The order of a sum differs.
        np.testing.assert_allclose(found, plain, rtol=1e-11, atol=1e-12, strict=True)
    return loops


@pytest.mark.parametrize("rows", [37, pytest.param(6, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_function_has_its_value(function, rows):
    assert_unchanged(function, *inputs(rows))


@pytest.mark.parametrize("space", [(9, 6), (9, 6, 3), (6, 3), (9, 3)])
def test_any_choice_of_the_rows_gives_the_same_value(space, monkeypatch):
    monkeypatch.setattr(plan, "_spaces", lambda equations: [space])
    loops = assert_unchanged(rows_have_two_axes, *inputs(9))
    assert [layout.space for layout in loops.layouts] == [space]


@pytest.mark.parametrize("lanes", [2, 8])
def test_other_processors_vectors_give_the_same_value(lanes, monkeypatch):
    monkeypatch.setattr(native, "lanes", lambda: lanes)
    assert_unchanged(regression, *inputs(37))


@pytest.mark.parametrize(
    ("triple", "processor", "lanes", "instruction"),
    [
        ("arm64-apple-darwin", "apple-m1", 2, "fmla"),
        ("aarch64-unknown-linux-gnu", "generic", 2, "fmla"),
        ("x86_64-unknown-linux-gnu", "x86-64", 2, "mulpd"),
        ("x86_64-pc-windows-msvc", "haswell", 4, "ymm"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", 8, "zmm"),
    ],
)
def test_a_loop_compiles_to_vector_code_for_other_processors(
    triple, processor, lanes, instruction, monkeypatch
):
    texts, registered = [], native.registered
    always_share(monkeypatch)
    monkeypatch.setattr(native, "lanes", lambda: lanes)
    monkeypatch.setattr(native, "registered", lambda text: texts.append(text) or registered(text))
    data, w = inputs(37)
    with FLOAT64.scope():
        loops = plan.planned(regression, data, w)
        jax.eval_shape(loops, loops.pack(data), data, w)
    module = linking.llvm.parse_assembly(texts[0] + xla_ffi.handler("handler", "loop"))
    machine = linking.target_machine(triple, processor)
    module.triple, module.data_layout = triple, str(machine.target_data)
    assert instruction in machine.emit_assembly(module.clone())
    assert b"handler" in machine.emit_object(module)


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(rows=st.integers(5, 70))
def test_rows_that_fill_up_the_last_block_add_nothing(rows):
    x = np.random.default_rng(rows).uniform(1, 2, rows)

    def at_zero_a_nan(data, w):
        z = jnp.log(data[0] * w) / data[0]
        return z.sum(), z @ data[0], (z > 0).all(), (z < 0).any()

    _, found = in_loops(at_zero_a_nan, [x], 2.0)
    np.testing.assert_allclose(found, [sum(np.log(2 * x) / x), sum(np.log(2 * x)), 1, 0], 1e-13)


@pytest.mark.parametrize("distinct", [1, 7, 5000])
def test_work_on_repeated_counts_is_reused_at_each_position(distinct, monkeypatch):
    monkeypatch.setitem(vars(SHARING), "chunk_bytes", 2**10)
    rng = np.random.default_rng(distinct)
    y, x = rng.integers(distinct, size=2003).astype(float), rng.normal(size=2003)
    shapes = np.array([0.5, 3.0, 40.0])

    def terms(data, shape):
        rows = gammaln(data[0] + shape) * data[1]
        return rows.sum(), rows

    with FLOAT64.scope():
        loops = plan.planned(terms, [y, x], 1.0)
        packed, (layout,) = loops.pack([y, x]), loops.layouts
        sums, rows = jax.jit(jax.vmap(lambda shape: loops(packed, [y, x], shape)))(shapes)
    expected = special.gammaln(y + shapes[:, None]) * x
    np.testing.assert_allclose(rows, expected, rtol=1e-13, atol=1e-14)
    np.testing.assert_allclose(sums, expected.sum(axis=1), rtol=1e-11)
    assert packed[0][:, layout.flag].sum() <= 2 * distinct


def test_a_batch_of_data_sets_has_each_ones_value():
    x = np.random.default_rng(0).normal(size=(2, 37))
    with FLOAT64.scope():
        loops = plan.planned(lambda data, w: jnp.exp(data[0] * w).sum(), [x[0]], 0.5)
        packed = [np.stack([loops.pack([own])[0] for own in x])]
        found = jax.vmap(lambda packed, own: loops(packed, [own], 0.5))(packed, x)
    np.testing.assert_allclose(found, np.exp(x / 2).sum(axis=1), rtol=1e-13)


def test_the_rules_have_the_names_of_jaxs_primitives():
    known = {value.name for value in vars(lax).values() if isinstance(value, Primitive)}
    assert set(rules.RULES) - known <= {"add_any"}
