"""After any change to a model, or to what its code reads, a call sees what a first call would."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.sparse
from pymc.distributions import transforms

import leapjet as lj
from leapjet.model.graphs import ModelGraphs
from tests.fitting import assert_normal, fit
from tests.oracle import target_of

pytestmark = pytest.mark.filterwarnings("ignore:.*calls back to the host")
Y = np.array([1.0, 2.0, 3.0, 4.0])


class Scaling(pt.Op):
    """Its gradient holds the factor that it had when that was built."""

    itypes = otypes = (pt.dscalar,)

    def __init__(self, factor):
        self.factor = factor

    def perform(self, node, inputs, outputs):
        self.calls = getattr(self, "calls", 0) + 1
        outputs[0][0] = np.asarray(inputs[0] * self.factor[0])

    def pullback(self, inputs, outputs, changes):
        return [changes[0] * float(self.factor[0])]


class Handing(Scaling):
    """Its gradient is another Op, which is given the factor of the moment."""

    def pullback(self, inputs, outputs, changes):
        return [Fixed(float(self.factor[0]))(changes[0])]


class Fixed(pt.Op):
    itypes = otypes = (pt.dscalar,)

    def __init__(self, factor):
        self.factor = factor

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray(inputs[0] * self.factor)


class Stretch(transforms.Transform):
    name = "stretch"

    def __init__(self, factor):
        self.factor = factor

    def forward(self, value, *_):
        return value / float(self.factor[0])

    def backward(self, value, *_):
        return value * float(self.factor[0])

    def log_jac_det(self, value, *_):
        return pt.full_like(value, np.log(self.factor[0]))


def reading(a):
    return lambda value, mean: -float(a[0]) * (value - mean) ** 2


def in_a_mixture(a):
    parts = [pm.CustomDist.dist(pm.Normal("m"), logp=reading(a)), pm.Normal.dist()]
    pm.Mixture("y", [0.5, 0.5], parts, observed=Y)


def in_a_scan(a):
    def step(last, m):
        return pt.tanh((last * a).sum() / 9 + m)

    path = pytensor.scan(step, None, [pt.zeros(())], [pm.Normal("m")], 3, return_updates=False)
    pm.Potential("y", path.sum())


def in_a_sparse_matrix(a):
    matrix = scipy.sparse.csr_matrix((a, np.arange(4), np.arange(5)))
    held = pytensor.sparse.as_sparse_variable(matrix)
    held.data.data = a  # PyTensor has made a copy.
    product = pytensor.sparse.structured_dot(held, pm.Normal("m", shape=(4, 1)))
    pm.Potential("y", product.sum())


def with_named_dims(a):
    pm.modelcontext(None).add_coord("k", range(4))
    effect = pmd.ZeroSumNormal("m", core_dims=["k"])
    seen, weights = (pmd.as_xtensor(values, dims=["k"]) for values in (Y, a))
    pmd.Normal("y", effect * weights, observed=seen)


def bounded(bounds):
    return lambda a: pm.Normal("m", transform=bounds(a), initval=0.1)


# Each takes an array, and uses it without a copy or reads it only when it is asked.
MODELS = {
    "predictor": lambda a: pm.Normal("y", pm.Normal("m") * a, observed=Y),
    "folded": lambda a: pm.Normal("y", pm.Normal("m"), pt.exp(pt.as_tensor(a)), observed=Y),
    "scan": in_a_scan,
    "sparse": in_a_sparse_matrix,
    "density": lambda a: pm.CustomDist("y", pm.Normal("m"), logp=reading(a), observed=Y),
    "mixture": in_a_mixture,
    "transform": bounded(Stretch),
    "bounds": bounded(lambda a: transforms.Interval(bounds_fn=lambda *_: (0, float(a[0])))),
    "op": lambda a: pm.Normal("y", Scaling(a)(pm.Normal("m")), observed=Y),
    "op of the gradient": lambda a: pm.Normal("y", Handing(a)(pm.Normal("m")), observed=Y),
    "named dims": with_named_dims,
    "support point": lambda a: pm.CustomDist(
        "m", logp=lambda m: -(m**2), support_point=lambda rv, size: pt.constant(float(a[0]))
    ),
    "count": lambda a: pm.Truncated("y", pm.Poisson.dist(pm.Gamma("m", 2, 1)), a, observed=Y + 4),
}


def built(case, array):
    with pm.Model() as model:
        MODELS[case](array)
    return model


def evaluated(model):
    compiled = lj.compile(model)
    start = compiled.initial_point(0)
    logp, gradient = compiled.logp_and_grad({name: value + 0.3 for name, value in start.items()})
    return np.hstack([logp, *map(np.ravel, gradient.values())])


@pytest.mark.parametrize("case", MODELS)
@pytest.mark.quick_every(3)
def test_a_call_after_a_change_in_place_equals_a_first_call(case):
    array, later = np.ones(4), np.array([2.0, 1.0, 3.0, 2.0])
    model = built(case, array)
    before = evaluated(model)
    array[:] = later
    found, expected = evaluated(model), evaluated(built(case, later.copy()))
    assert not np.allclose(before, expected)
    np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("case", MODELS)
def test_an_unchanged_model_keeps_its_graphs(case):
    model = built(case, np.ones(4))
    first = target_of(model)
    first.logdensity_and_grad(np.zeros(first.coordinates.size))
    assert target_of(model).code.trace is first.code.trace


def test_a_model_without_a_density_keeps_its_graphs():
    with pm.Model() as model:
        pm.CustomDist("x", random=lambda rng, size: rng.normal(size=size))
    assert ModelGraphs(model).cached("key", object) is ModelGraphs(model).cached("key", object)


def test_a_compiled_model_follows_an_array_that_changes():
    array = np.linspace(1, 2, 100)
    with pm.Model() as model:
        pm.Potential("y", (pm.Flat("m") * array).sum())
    compiled = lj.compile(model)
    for _ in range(2):
        assert compiled.logp({"m": 1.0}) == pytest.approx(array.sum())
        array *= 3


def test_a_function_in_jax_is_traced_by_every_call():
    with pm.Model() as model:
        pm.Potential("y", pytensor.wrap_jax(lambda x: -(x**2))(pm.Flat("m")))
    assert ModelGraphs(model).terms() is not ModelGraphs(model).terms()


def test_data_keeps_the_sign_of_a_zero():
    with pm.Model() as model:
        pm.Normal("m", pt.arctan2(pm.Data("zero", 0.0), -1.0), 0.1)
    for zero, mean in ((0.0, np.pi), (-0.0, -np.pi)):
        pm.set_data({"zero": zero}, model)
        assert_normal(fit(model).posterior["m"], mean, 0.1)


def test_a_result_does_not_follow_its_data():
    with pm.Model() as model:
        pm.Normal("m", pm.Data("centre", np.zeros(2)))
    centre = np.ones(2)
    results = fit(model, 5), *lj.sample_many(model, [{"centre": centre}], draws=5, quiet=True)
    centre[:] = 7
    model["centre"].get_value(borrow=True)[:] = 7
    assert [result.constant_data["centre"].values.tolist() for result in results] == [
        [0, 0],
        [1, 1],
    ]
