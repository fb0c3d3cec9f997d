"""`CompiledModel` as a user's JAX code sees it."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import pytest
import xarray as xr

import leapjet as lj
from tests.models import core
from tests.oracle import assert_matches, points, reference

RNG = np.random.default_rng(0)
DATA = {"group": np.arange(40) % 3, "x": RNG.normal(size=40), "y": RNG.normal(size=40)}
OTHER = {"group": np.arange(7) % 2, "x": RNG.normal(size=7), "y": RNG.normal(size=7)}


def grouped(data=DATA):
    with pm.Model(coords={"row": range(len(data["x"]))}) as model:
        group, x, y = (pm.Data(name, value, dims="row") for name, value in data.items())
        scale, effect = pm.HalfNormal("scale"), pm.Normal("effect", shape=3, initval="prior")
        mean = pm.Deterministic("mean", scale * effect[group] * x, dims="row")
        pm.Normal("fit", mean, 1, observed=y, dims="row")
    return model


MODEL = grouped()
COMPILED, EXPECTED = lj.compile(MODEL), reference(MODEL)
POINTS = list(points(MODEL))
POINT, BATCH = POINTS[1], jax.tree.map(lambda *values: np.stack(values), *POINTS)


@pytest.fixture(params=[True, False], ids=["x64", "x32"])
def close(request):
    """Runs the test with JAX's 64-bit switch on or off; off, the user's `jit` rounds the point."""
    tolerance = 1e-10 if request.param else 1e-5
    with jax.enable_x64(request.param):
        yield lambda *trees: jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), *trees
        )
        assert jax.config.jax_enable_x64 == request.param


def test_a_plain_call_is_in_double_precision(close):
    logp, gradients = COMPILED.logp_and_grad(POINT)
    np.testing.assert_allclose([logp, COMPILED.logp(POINT)], EXPECTED(POINT)[0], rtol=1e-13)
    close(gradients, EXPECTED(POINT)[1])


def test_under_jit(close):
    close(jax.jit(COMPILED.logp_and_grad)(POINT), EXPECTED(POINT))
    close(jax.jit(lambda point: 2 * COMPILED.logp(point) + 1)(POINT), 2 * EXPECTED(POINT)[0] + 1)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_under_vmap_and_grad(close, wrap):
    expected = jax.tree.map(lambda *values: np.stack(values), *map(EXPECTED, POINTS))
    close(wrap(jax.vmap(COMPILED.logp_and_grad))(BATCH), expected)
    close(wrap(jax.vmap(jax.value_and_grad(COMPILED.logp)))(BATCH), expected)
    close(jax.grad(wrap(COMPILED.logp))(POINT), EXPECTED(POINT)[1])


def test_in_a_users_loop(close):
    def ascend(point, gradient):
        return jax.tree.map(lambda x, g: x + 0.01 * g, point, gradient(point))

    step = lambda _, point: ascend(point, jax.grad(COMPILED.logp))  # noqa: E731
    slope = lambda point: EXPECTED(point)[1]  # noqa: E731
    close(jax.lax.fori_loop(0, 2, step, POINT), ascend(ascend(POINT, slope), slope))


def test_constrain_gives_variables_and_deterministics(close):
    scale, effect = np.exp(BATCH["scale_log__"]), BATCH["effect"]
    mean = scale[:, None] * effect[:, DATA["group"]] * DATA["x"]
    expected = {"scale": scale, "effect": effect, "mean": mean}
    close(jax.jit(jax.vmap(COMPILED.constrain))(BATCH), expected)


def test_the_initial_point_follows_the_key(close):
    keys = jax.random.split(jax.random.key(0), 500)
    starts = jax.jit(jax.vmap(COMPILED.initial_point))(keys)
    close(COMPILED.initial_point(keys[3]), jax.tree.map(lambda x: np.asarray(x)[3], starts))
    close(starts["scale_log__"], POINTS[0]["scale_log__"])
    # The standard deviation of 1,500 normal draws has an error of 0.018.
    assert abs(np.std(np.asarray(starts["effect"])) - 1) < 0.08


def test_data_overrides_leave_the_model_alone(close):
    expected = reference(grouped(OTHER))(POINT)
    close(COMPILED.logp_and_grad(POINT, OTHER), expected)
    close(jax.jit(COMPILED.logp_and_grad)(POINT, OTHER), expected)
    close(COMPILED.logp_and_grad(POINT), EXPECTED(POINT))


def test_vmap_over_data_sets(close):
    sets = np.stack([DATA["y"], -DATA["y"]])
    expected = [COMPILED.logp(POINT, {"y": y}) for y in sets]
    close(jax.vmap(lambda y: COMPILED.logp(POINT, {"y": y}))(sets), np.array(expected))
    assert expected[0] != expected[1]


def test_a_traced_index_out_of_range_gives_no_density():
    assert jax.jit(COMPILED.logp)(POINT, {"group": jnp.full(40, 3)}) == -np.inf


def test_set_data_is_seen_and_compiles_only_for_new_shapes(caplog):
    model = grouped()
    compiled, flipped = lj.compile(model), DATA | {"group": 2 - DATA["group"]}
    compiled.logp(POINT)
    for data, compiles in ((flipped, False), (OTHER, True), (DATA, False)):
        pm.set_data(data, model=model, coords={"row": range(len(data["x"]))})
        caplog.clear()
        with jax.log_compiles():
            logp = compiled.logp(POINT)
        assert ("Compiling" in caplog.text) == compiles
        np.testing.assert_allclose(logp, reference(model)(POINT)[0], rtol=1e-12)


@pytest.mark.parametrize(
    ("point", "data", "message"),
    [
        ({"scale": 1.0}, None, "lacks 'scale_log__' and 'effect'"),
        (BATCH, None, "'scale_log__' takes an array of shape"),
        (POINT, {"z": [1.0]}, "'z' is not a pm.Data"),
        (POINT, {"x": [1.0], "y": [1.0, 2.0]}, "'y' has 2 entries along 'row'"),
        (POINT, {"group": DATA["x"]}, "'group' holds values of type int"),
    ],
)
def test_a_wrong_argument_is_named(point, data, message):
    with pytest.raises(lj.LeapjetError, match=message):
        COMPILED.logp(point, data)


@pytest.mark.parametrize("name", sorted(core.CASES.keys() - {"latent_walk_jax_inner_mode"}))
def test_core_models_match(name):
    assert_matches(core.CASES[name]())


def test_a_scans_own_mode_changes_nothing():
    compiled = lj.compile(core.latent_walk_jax_inner_mode())
    point = {name: np.asarray(value) for name, value in compiled.initial_point(1).items()}
    assert np.ptp(point["path"]) > 0
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9),
        compiled.logp_and_grad(point),
        reference(core.latent_walk())(point),
    )


def test_a_users_strict_promotion_does_not_reach_the_models_graph():
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(pm.Flat("rate")), observed=pm.Data("seen", [1, 4]))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        _, gradient = lj.compile(model).logp_and_grad({"rate": np.zeros(())})
    assert float(gradient["rate"]) == pytest.approx(3)


def test_labelled_data_is_matched_by_its_dims():
    with pm.Model(coords={"shop": [0, 1], "day": [0, 1]}) as model:
        sales = pm.Data("sales", np.zeros((2, 2)), dims=("shop", "day"))
        pm.Potential("first_shop", pm.Flat("weight") * sales[0].sum())
    by_day = xr.DataArray([[1.0, 10.0], [2.0, 20.0]], dims=("day", "shop"))
    assert float(lj.compile(model).logp({"weight": 1.0}, {"sales": by_day})) == 3


def test_a_compiled_model_pickles_after_use_with_its_data_device_and_precision():
    with pm.Model() as model:
        seen = pm.Data("seen", [1.0, 2.0])
        pm.CustomDist("y", pm.Normal("x"), logp=lambda y, x: -abs(y - x), observed=seen)
    device = jax.devices("cpu")[1]
    compiled = lj.compile(model, device=device, precision="float32")
    before = compiled.logp({"x": 0.0})
    stored = pickle.dumps(compiled)
    seen.set_value(np.array([5.0, 5.0]))
    after = pickle.loads(stored).logp({"x": 0.0})
    assert (after, after.dtype, after.devices()) == (before, np.float32, {device})
    assert after == pytest.approx(-3 - np.log(2 * np.pi) / 2)
    assert pickle.loads(stored).logp({"x": 0.0}, {"seen": [0.0, 1.0]}) == pytest.approx(before + 2)
