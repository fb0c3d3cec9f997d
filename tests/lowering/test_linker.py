import pickle
import subprocess
import sys

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse
import scipy.stats
from pytensor.link.jax.ops import JAXOp

import leapjet as lj
from leapjet.backend import executables
from leapjet.lowering import program
from tests.models import core
from tests.oracle import QUICK, points

pytestmark = pytest.mark.filterwarnings("error:This function runs in NumPy")


def assert_as_default(inputs, outputs, *calls):
    ours, reference = (pytensor.function(inputs, outputs, mode=mode) for mode in (lj.MODE, QUICK))
    for values in calls:
        for result, expected in zip(ours(*values), reference(*values), strict=True):
            assert type(result) is np.ndarray and result.flags.writeable
            # The reference computes a float32 graph in float32.
            np.testing.assert_allclose(result, expected, rtol=1e-6, strict=True)


def test_outputs_are_numpy_arrays_of_the_declared_type():
    x, n = pt.vector(dtype="float32"), pt.lscalar()
    outputs = [pt.exp(x), x.sum(), x.argmax(), x > 1, x, n + 1, pt.constant(2.5), x[:n] * 2]
    assert_as_default([x, n], outputs, ([1, 3, 2], 2), ([4, 0], 1))


def test_shapes_may_follow_integer_inputs():
    x, n = pt.vector(), pt.lscalar()
    powers = pytensor.scan(lambda p: p * x, outputs_info=x, n_steps=n, return_updates=False)
    outputs = [powers, x.reshape((n, -1)), pt.arange(n) * x[0]]
    assert_as_default([x, n], outputs, (np.arange(6.0), 2), (np.arange(6.0), 3))


def test_a_mask_that_a_sum_ends_stays_on_the_device():
    x = pt.vector()
    assert_as_default([x], [pt.log(x[x > 0]).sum()], ([1.0, -2, 3],), ([-1.0, 2, -3],))


def test_a_result_whose_shape_depends_on_reals_is_computed_on_the_host():
    x = pt.vector()
    with pytest.warns(UserWarning, match="runs in NumPy"):
        assert_as_default([x], [x[x > 0]], ([1.0, -2, 3],), ([-1.0, 2, -3],))


def test_sparse_matrices_go_in_and_come_out():
    matrix, x = pytensor.sparse.csr_matrix(), pt.scalar()
    value = scipy.sparse.csr_matrix(np.eye(3))
    result = pytensor.function([matrix, x], matrix * x, mode=lj.MODE)(value, 2.0)
    assert result.format == "csr"
    np.testing.assert_array_equal(result.toarray(), 2 * np.eye(3))


def test_updates_leave_numpy_values_in_shared_variables():
    total, count, x = pytensor.shared(np.zeros(2)), pytensor.shared(0), pt.vector()
    add = pytensor.function([x], total, updates={total: total + x, count: count + 1}, mode=lj.MODE)
    np.testing.assert_array_equal([add([1.0, 2.0]), add([1.0, 2.0])], [[0, 0], [1, 2]])
    assert type(total.get_value(borrow=True)) is np.ndarray
    np.testing.assert_array_equal(total.get_value(), [2, 4])
    assert count.get_value() == 2


def test_new_shared_values_compile_nothing(monkeypatch):
    weights, x = pytensor.shared(np.ones(3)), pt.vector()
    function = pytensor.function([x], x @ pt.exp(weights), mode=lj.MODE)
    function(np.ones(3))
    monkeypatch.delattr(executables, "lower")
    weights.set_value(np.zeros(3))
    assert function(np.ones(3)) == 3


def test_a_failed_check_raises_and_updates_nothing():
    total, x = pytensor.shared(0.0), pt.scalar("x")
    positive = pytensor.raise_op.Assert("x must be positive")(x, x > 0)
    add = pytensor.function([x], [], updates={total: total + positive}, mode=lj.MODE)
    add(1.0)
    with pytest.raises(AssertionError, match="x must be positive"):
        add(-1.0)
    assert total.get_value() == 1


def test_an_rng_advances_only_if_it_is_updated():
    rng = pytensor.shared(np.random.default_rng(1))
    following, draw = pt.random.normal(size=3, rng=rng).owner.outputs
    still = pytensor.function([], draw, mode=lj.MODE)
    moving = pytensor.function([], draw, updates={rng: following}, mode=lj.MODE)
    first = still()
    np.testing.assert_array_equal(still(), first)
    np.testing.assert_array_equal(moving(), first)
    assert isinstance(rng.get_value(), np.random.Generator)
    assert scipy.stats.kstest(np.ravel([moving() for _ in range(300)]), "norm").pvalue > 1e-3
    rng.set_value(np.random.default_rng(1))
    np.testing.assert_array_equal(moving(), first)


def test_an_rng_that_is_passed_through_keeps_its_state():
    rng, generator = pt.random.type.random_generator_type(), np.random.default_rng(1)
    result = pytensor.function([rng], rng, mode=lj.MODE)(generator)
    assert result is not generator
    assert result.bit_generator.state == generator.bit_generator.state


def test_a_function_can_be_copied_and_pickled():
    scale, x = pytensor.shared(2.0), pt.vector()
    function = pytensor.function([x], scale * x, mode=lj.MODE)
    assert function([1.0]) == 2
    assert function.copy(swap={scale: pytensor.shared(3.0)})([1.0]) == 3
    assert pickle.loads(pickle.dumps(function))([2.0]) == 4


@pytest.mark.parametrize("name", ["shared_splines", "latent_walk_jax_inner_mode"])
def test_a_models_density_and_gradient(name):
    model, plain = core.CASES[name](), core.CASES[name.removesuffix("_jax_inner_mode")]()
    for method in (pm.Model.compile_logp, pm.Model.compile_dlogp):
        ours, reference = method(model, mode=lj.MODE), method(plain, mode=QUICK)
        for point in points(plain, 2):
            np.testing.assert_allclose(ours(point), reference(point), rtol=1e-8, atol=1e-8)


def test_pm_draw_follows_its_seed():
    x = pm.Gamma.dist(3.0, 2.0)
    first, again, other = (pm.draw(x, 500, random_seed=seed, mode=lj.MODE) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.isin(first, other).any()
    assert scipy.stats.kstest(first, scipy.stats.gamma(3, scale=0.5).cdf).pvalue > 1e-3


def test_pymcs_predictive_functions():
    options = {"compile_kwargs": {"mode": lj.MODE}}
    with core.normal_mean() as model:
        prior = pm.sample_prior_predictive(500, random_seed=1, **options)
        prior["posterior"] = prior["prior"]
        new = pm.sample_posterior_predictive(prior, random_seed=2, progressbar=False, **options)
        pm.compute_log_likelihood(prior, progressbar=False, **options)
    centre = prior["prior"]["centre"].values[..., None]
    noise = new["posterior_predictive"]["readings"].values - centre
    for draws in (centre, noise):
        assert scipy.stats.kstest(draws.ravel(), "norm").pvalue > 1e-3
    expected = scipy.stats.norm.logpdf(model.rvs_to_values[model["readings"]].data, centre)
    np.testing.assert_allclose(prior["log_likelihood"]["readings"], expected)


def test_pm_fit_finds_a_conjugate_posterior():
    with core.normal_mean() as model:
        fit = pm.fit(
            3000,
            obj_optimizer=pm.adam(learning_rate=0.005),
            random_seed=1,
            progressbar=False,
            compile_kwargs={"mode": lj.MODE},
        )
    mean, spread = (parameter.get_value() for parameter in fit.params)
    # Adam at this rate leaves the parameters wandering by about 0.03.
    assert mean == pytest.approx(model.rvs_to_values[model["readings"]].data.sum() / 11, abs=0.1)
    assert np.logaddexp(0, spread) == pytest.approx(11**-0.5, abs=0.1)


def test_global_settings_stay_as_they_were():
    script = """
import sys, jax, pymc, pytensor
def settings():
    return dict(jax.config.values), str(pytensor.config), set(pytensor.compile.predefined_linkers)
before = settings()
import leapjet
x = pytensor.tensor.scalar()
assert pytensor.function([x], x + 1e-12, mode=leapjet.MODE)(1.0) > 1
after = settings()
assert before[0].items() <= after[0].items() and before[1:] == after[1:]
assert "pytensor.link.jax.dispatch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_scan_in_this_mode_runs_inside_another_back_end():
    start = pt.vector("start")
    path = pytensor.scan(
        lambda x: 2 * x, outputs_info=[start], n_steps=3, mode=lj.MODE, return_updates=False
    )
    found = pytensor.function([start], path, mode=QUICK)([1.0, 3.0])
    np.testing.assert_array_equal(found, [[2, 6], [4, 12], [8, 24]])


def test_it_runs_where_the_user_has_turned_jit_off():
    x = pt.vector("x")
    with jax.disable_jit():
        assert pytensor.function([x], x.sum(), mode=lj.MODE)([1.0, 2.0]) == 3


def test_a_split_needs_a_size_for_each_part():
    x, sizes = pt.vector("x"), pt.lvector("sizes")
    split = pytensor.function([x, sizes], pt.split(x, sizes, n_splits=2), mode=lj.MODE)
    with pytest.raises(lj.LeapjetError, match="'sizes'"):
        split(np.arange(6.0), [2, 2, 2])


def test_a_wrapped_jax_function_of_data_keeps_its_digits():
    form, data, x = pt.dvector().type, pytensor.shared(np.ones(2)), pt.vector("x")
    sine = JAXOp([form], [form], lambda values: (jax.numpy.sin(values),))
    function = pytensor.function([x], sine(data) + sine(x), mode=lj.MODE)
    for values in ([0.1, 0.2], [0.3, 0.4]):
        data.set_value(values)
        np.testing.assert_allclose(function(values), 2 * np.sin(values), rtol=1e-14)


def test_a_minibatch_of_shared_data_is_of_matching_rows_as_they_are_at_each_call(monkeypatch):
    x = pytensor.shared(np.arange(1000.0)[:, None] * [1, 2])
    y = pytensor.shared(np.arange(1000.0) * 10)
    rows, outcomes = pm.Minibatch(x, y, batch_size=50)
    w = pt.vector("w")
    outputs = [rows @ w, outcomes, x.shape[0] * pt.exp(w[0]), pm.Normal.dist(w[0])]
    function = pm.compile([w], outputs, mode=lj.MODE, random_seed=1)
    compared, same = [], program.same
    monkeypatch.setattr(program, "same", lambda a, b: compared.append(np.size(a)) or same(a, b))
    first, second = function(np.array([0.0, 5.0])), function(np.array([0.0, 5.0]))
    np.testing.assert_array_equal(first[0], first[1])
    assert (first[2], len(set(first[1])) > 40) == (1000, True)
    assert not np.array_equal(first[1], second[1])
    assert first[3] != second[3]
    y.get_value(borrow=True)[:] = -1
    assert (function(np.ones(2))[1] == -1).all()
    assert max(compared, default=0) < 1000
