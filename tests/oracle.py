"""PyMC's default back end, as the reference for densities and gradients."""

import warnings

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.mode import Mode

import leapjet as lj
from leapjet.config import SampleConfig
from leapjet.lowering.host import as_host
from leapjet.lowering.rewriting import rewritten
from leapjet.lowering.walk import Walk
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs
from leapjet.target.build import build_target

IS_OLD = tuple(map(int, pm.__version__.split(".")[:2])) < (6, 5)
"""An older PyMC than the lock's is wrong in some places where it serves as the oracle."""

# The default rewrites and each Op's reference implementation, without seconds of Numba for each
# graph. The exhaustive tests also compare with Numba itself.
QUICK = Mode(linker="py", optimizer="fast_run").excluding("fusion", "inplace", "BlasOpt")


def without_compilers():
    """Inner graphs and initial points ignore the mode, and would wait for a C compiler or Numba."""
    return pytensor.config.change_flags(cxx="", mode="FAST_COMPILE")


def reference(model, mode=QUICK):
    """From a point to the log density and the gradient of each continuous unknown."""
    logp = rewrite_pregrad(model.logp())
    wrt = model.continuous_value_vars
    gradients = pytensor.grad(logp, wrt, disconnected_inputs="ignore") if wrt else []
    with without_compilers():
        function = model.compile_fn(
            [logp, *gradients], inputs=model.value_vars, mode=mode, on_unused_input="ignore"
        )

    def evaluate(point):
        value, *slopes = function(point)
        return value, {variable.name: slope for variable, slope in zip(wrt, slopes, strict=True)}

    return evaluate


def points(model, count=3):
    """The initial point, then jittered ones."""
    with without_compilers():
        rng, start = np.random.default_rng(0), model.initial_point(random_seed=0)
    yield start
    for _ in range(count - 1):
        yield {
            name: value + rng.uniform(-0.5, 0.5, value.shape) if value.dtype.kind == "f" else value
            for name, value in start.items()
        }


def target_of(model, **arguments):
    """The very target that `sample` builds for these arguments."""
    return build_target(ModelGraphs(model), ModelData(), SampleConfig.from_arguments(**arguments))


def assert_matches(model, mode=QUICK):
    """The sampled density has PyMC's value, and its gradient wherever that value is finite."""
    target, expected, finite = target_of(model), reference(model, mode), []
    for point in points(model):
        logp, flat = target.logdensity_and_grad(*target.coordinates.from_model(point))
        expected_logp, expected_gradients = expected(point)
        np.testing.assert_allclose(logp, expected_logp, rtol=1e-6)
        finite.append(np.isfinite(expected_logp))
        if finite[-1]:
            found = target.coordinates.to_model(flat, ())
            for gradient, (name, exact) in zip(found, expected_gradients.items(), strict=True):
                # An entry that cancels to zero is compared on the scale of the others.
                floor = 1e-8 * max(np.abs(exact).max(initial=0), 1)
                np.testing.assert_allclose(gradient, exact, 1e-6, floor, err_msg=name)
    assert any(finite), "no gradient has been compared"


def assert_same_function(inputs, outputs, values, rtol=1e-9, atol=1e-11):
    """Under `jit`, so that the device computes it, and with the inputs as data, on the host."""
    with without_compilers():
        expected = pytensor.function(inputs, outputs, mode=QUICK, on_unused_input="ignore")(*values)
    with jax.enable_x64(True):
        on_device = jax.jit(lj.function(inputs, outputs))(*values)
    graph = rewritten(inputs, outputs)
    shared = [variable.get_value() for variable in graph.inputs[len(inputs) :]]
    on_host = Walk().run(graph, [*map(as_host, graph.inputs, [*values, *shared])])
    for results in (on_device, on_host):
        for result, reference_value in zip(results, expected, strict=True):
            assert np.shape(result) == np.shape(reference_value)
            np.testing.assert_allclose(result, reference_value, rtol, atol)


def potential(term, **starts):
    """A model whose density is `term` of flat unknowns, which start at the given values."""
    with pm.Model() as model:
        unknowns = [pm.Flat(name, shape=np.shape(v), initval=v) for name, v in starts.items()]
        pm.Potential("term", term(*unknowns))
    return model


def assert_lowers(build, *values, gradient=True, **tolerances):
    """`build` of symbolic stand-ins for `values` matches, and so does a gradient through it."""
    values = [np.asarray(value) for value in values]
    inputs = [
        pt.tensor(f"x{i}", dtype=v.dtype, shape=(None,) * v.ndim) for i, v in enumerate(values)
    ]
    outputs = build(*inputs)
    outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    if gradient:
        cost = pt.add(*(pt.sin(o).sum() for o in outputs if o.dtype.startswith("float")))
        reals = [variable for variable in inputs if variable.dtype.startswith("float")]
        outputs += pytensor.grad(cost, reals, disconnected_inputs="ignore")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*calls back to the host")
        assert_same_function(inputs, outputs, values, **tolerances)
