"""A density and its gradient, evaluated in NumPy, which spares a test the time to compile."""

from functools import partial

import pytensor
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import graph_inputs

from leapjet.lowering.host import as_host
from leapjet.lowering.rewriting import rewritten
from leapjet.lowering.walk import Walk
from leapjet.model import pipeline
from leapjet.model.terms import model_terms


def plain_density(model):
    total = sum(term.sum() for term in model_terms(model).values())
    return pipeline.plain_density(model.value_vars, total)


def evaluated(outputs, point):
    """The outputs as they stand, at a point that maps variables to their values."""
    shared = [v for v in graph_inputs(outputs) if hasattr(v, "get_value")]
    return _run(FunctionGraph([*point, *shared], outputs, copy_inputs=False), point)


def lowered(outputs, inputs):
    """From a point to the outputs, after the rewrites that come before the lowering."""
    checks = ["local_check_parameter_to_ninf_switch"]
    return partial(_run, rewritten([*inputs], outputs, including=checks))


def as_lowered(outputs, point):
    return lowered(outputs, point)(point)


def with_gradient(logp, unknowns):
    reals = [v for v in unknowns if v.dtype.startswith("float")]
    return [logp, *pytensor.grad(logp, reals, disconnected_inputs="ignore")]


def _run(graph, point):
    values = [*point.values(), *(v.get_value() for v in graph.inputs[len(point) :])]
    return Walk().run(graph, [*map(as_host, graph.inputs, values)])
