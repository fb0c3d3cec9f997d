"""A model that is built again reuses graphs and programs, and a nearly equal one does not."""

import gc
import weakref

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import grad_clip, grad_scale
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

import leapjet as lj
from leapjet.lowering import reuse
from leapjet.model import density, pipeline
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs
from tests.fitting import assert_normal, compilations, exact_means, fit, grouped
from tests.oracle import IS_OLD, target_of

POINT = np.array([0.3, -1.2, 0.7])


def model_of(term, transform=None, check_bounds=True):
    with pm.Model(check_bounds=check_bounds) as model:
        pm.Potential("term", pt.sum(term(pm.Flat("x", shape=3, default_transform=transform))))
    return model


def evaluated(model):
    """The density and its gradient, from the graph that a fit lowers."""
    graphs = ModelGraphs(model)
    graph = density.density_graph(graphs, density.plain_logp(graphs))
    return np.hstack(ModelData().evaluate(graph, [POINT]))


def afresh(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reuse, "_remembered", reuse._new_cache())
        return evaluated(model)


def looped(x, weights):
    def step(entry, last):
        return pt.tanh((last * weights).sum() + entry)

    return pytensor.scan(step, [x], [pt.zeros((), "float64")], return_updates=False)


def wrapped(x, **options):
    inner = x.type()
    return OpFromGraph([inner], [pt.sin(inner)], **options)(x)


class Scaled(pt.Op):
    """All of these are equal to PyTensor, as happens when a user's `__props__` is incomplete."""

    __props__ = ()
    itypes = otypes = (pt.dvector,)

    def __init__(self, factor):
        self._factor = factor

    def perform(self, node, inputs, outputs):
        outputs[0][0] = self._factor * inputs[0]

    def pullback(self, inputs, outputs, changes):
        return [self(changes[0])]


NEARLY_EQUAL = {
    "last bit": (lambda x, a: x * a, 0.1, np.nextafter(0.1, 1)),
    "sign of zero": (lambda x, a: pt.arctan2(np.float64(a), -(x**2)), 0.0, -0.0),
    "large integer": (lambda x, a: x * (((x > 5) + np.int64(a)) % 2), 2**53, 2**53 + 1),
    "index": (lambda x, a: x[np.array([0, a])] ** 2, 1, 2),
    "slice": (lambda x, a: x[:a] ** 2, 1, 2),
    "axis": (lambda x, a: pt.outer(x, x**2).sum(axis=a) ** 2, 0, 1),
    "order of operands": (lambda x, a: pt.arctan2(*[x, x**2][::a]), 1, -1),
    "order in memory": (lambda x, a: (a @ x) ** 2, np.tri(3), np.tri(3).T),
    "data": (lambda x, a: x * pm.Data("a", a), 2.0, 3.0),
    "scaled gradient": (lambda x, a: grad_scale(x**2, a), 0.5, 0.25),
    "clipped gradient": (lambda x, a: 3 * grad_clip(x**2, -a, a), 0.5, 0.25),
    "constant in a loop": (looped, np.array([0.1, 0.2]), np.array([0.1, 0.3])),
    "custom gradient": (lambda x, a: wrapped(x, pullback=lambda i, o, g: [a * g[0]]), 2, 3),
    "Python code": (lambda x, a: Scaled(a)(x), 2.0, 3.0),
    "custom density": (
        lambda x, a: pm.logp(pm.CustomDist.dist(x, logp=lambda v, m: -a * (v - m) ** 2), 1.0),
        2.0,
        3.0,
    ),
}


@pytest.mark.parametrize("case", NEARLY_EQUAL)
def test_nearly_equal_models_have_their_own_densities(case):
    if IS_OLD and case in ("scaled gradient", "clipped gradient"):
        pytest.skip("PyMC 6.3 drops these Ops before it differentiates")
    term, *values = NEARLY_EQUAL[case]
    expected = [afresh(model_of(lambda x, a=a: term(x, a))).tolist() for a in values]
    found = [evaluated(model_of(lambda x, a=a: term(x, a))).tolist() for a in values * 2]
    assert expected[0] != expected[1]
    assert found == expected * 2


def test_transforms_and_checks_of_bounds_tell_models_apart():
    def term(x):
        return pm.logp(pm.Binomial.dist(2, x + 0.5), 0)

    transforms = pm.distributions.transforms
    options = [{"transform": transforms.Interval(-0.4, upper)} for upper in (0.3, 0.4)]
    options += [{}, {"check_bounds": False}]
    found = [repr(evaluated(model_of(term, **each))) for each in options]
    assert found == [repr(afresh(model_of(term, **each))) for each in options]
    assert len(set(found)) == len(options)


STEPS = [
    lambda x, a: x + a,
    lambda x, a: x * a,
    lambda x, a: pt.tanh(x) - np.array([a, 1, 1]),
    lambda x, a: x * pm.Data(f"data{len(pm.modelcontext(None).data_vars)}", a),
    lambda x, a: pt.switch(x > a, x, x[::-1]),
    lambda x, a: grad_scale(x, a),
]
steps = st.tuples(st.sampled_from(STEPS), st.sampled_from([0.0, -0.0, 1.0, 1 + 2**-52, -1.0, 2.0]))


@given(st.lists(steps, min_size=1, max_size=3), steps, st.integers(0, 2))
def test_no_earlier_model_changes_a_density(recipe, change, place):
    def build(recipe):
        def term(x):
            for step, number in recipe:
                x = step(x, np.float64(number))
            return pt.sin(x)

        return model_of(term)

    other = [*recipe[:place], change, *recipe[place + 1 :]]
    evaluated(build(recipe))
    np.testing.assert_array_equal(evaluated(build(other)), afresh(build(other)))


@pytest.mark.parametrize("term", [lambda x, a: x[:2] * a[::-1], looped])
def test_a_change_to_an_earlier_models_array_reaches_no_later_model(term):
    array = np.array([0.1, 0.2])
    expected = evaluated(model_of(lambda x: term(x, array)))
    array[:] = 5
    found = evaluated(model_of(lambda x: term(x, np.array([0.1, 0.2]))))
    assert found.tolist() == expected.tolist()


def test_a_model_built_again_repeats_no_work_and_reads_its_own_data(monkeypatch):
    monkeypatch.setenv("LEAPJET_CACHE", "off")
    first = grouped()
    before = fit(first)
    rewritten = pipeline.rewritten

    def only_starts(inputs, outputs, **options):
        """The graph of the starts is random, and so is not remembered."""
        assert any(isinstance(v.type, RandomType) for v in ancestors(outputs))
        return rewritten(inputs, outputs, **options)

    monkeypatch.setattr(pipeline, "rewritten", only_starts)
    monkeypatch.delattr(pytensor, "grad")
    second = grouped(shift=4.0)
    with compilations() as compiled:
        assert fit(grouped()).posterior.equals(before.posterior)
        pm.set_data({"seen": np.linspace(-9, 3, 12)}, first)
        for model in (second, first):
            assert_normal(fit(model, 1000).posterior["mean"], *exact_means(model))
    assert not compiled


def test_an_error_names_the_data_of_the_model_at_hand():
    def build(name, index):
        return model_of(lambda x: x[pm.Data(name, np.array([index]))])

    target_of(build("first", 0))
    with pytest.raises(lj.LeapjetError, match="'second'"):
        target_of(build("second", 7))


def test_a_model_and_its_data_are_freed():
    model = grouped()
    fit(model, 10, tune=10)
    held = [weakref.ref(x) for x in (model, model["seen"], model["seen"].get_value(borrow=True))]
    del model
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in held] == [None] * 3


@pytest.mark.parametrize(("limit", "value"), [("KEPT_LISTINGS", 10), ("KEPT_BYTES", 8000)])
def test_the_oldest_graphs_are_forgotten(limit, value, monkeypatch):
    monkeypatch.setattr(reuse, limit, value)
    monkeypatch.setattr(reuse, "_remembered", reuse._new_cache())
    built = []

    def ask(number):
        x = pt.vector()
        y = x + np.arange(100.0) * number
        graph = FunctionGraph([x], [y], clone=False)
        reuse.remembered("", [x], [y], lambda: built.append(number) or graph)

    for number in [*range(1, 13), 12, 3, 1]:
        ask(number)
    assert built == [*range(1, 13), 1]
