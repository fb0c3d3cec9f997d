"""The one way from a model's graph to a graph that can be lowered.

Every call's graphs come through here, so a number is the same whichever call computes it. This is
the only caller of the passes, of PyTensor's rewrites and of the cache of rewritten graphs.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import toposort
from pytensor.scalar.math import GammaLn
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.special import LogAddExp, LogSumExp

from leapjet.lowering.masks import with_fixed_shapes
from leapjet.lowering.reuse import remembered
from leapjet.lowering.rewriting import rewritten
from leapjet.lowering.turns import GRAPH_WORK
from leapjet.model.passes import (
    branches,
    covariances,
    distances,
    draws,
    families,
    gammas,
    least_squares,
    links,
    literals,
    matrices,
    offsets,
    products,
    python_ops,
    roots,
    supports,
    sweeps,
    tails,
    zero_sums,
    zero_weights,
)
from leapjet.model.passes.least_squares import Shapes
from leapjet.model.passes.sweeps import Outputs

type Kind = Literal["value", "draws", "gradient", "form", "speed"]

VALUE: tuple[Kind, ...] = ("value", "draws")
"""These passes change a number. They run for every purpose, and inside every inner graph."""
GRADIENT: tuple[Kind, ...] = (*VALUE, "gradient")
"""Wherever a gradient is taken, further passes keep that right and finite."""
DENSITY: tuple[Kind, ...] = (*GRADIENT, "form")
"""A whole density is also in PyTensor's canonical form, which the passes for speed read."""
SPEED: tuple[Kind, ...] = ("speed",)
"""These give the same number to rounding, which `model/guard.py` and `target/guard.py` check."""


class Pass(NamedTuple):
    """A pass maps the outputs of a graph to others, and leaves that graph as it is."""

    name: str
    kind: Kind
    apply: Callable[..., Outputs]
    needs: Sequence[tuple[type, ...]] = ()
    """It has nothing to do unless the graph has an Op of each of these groups."""
    reads: tuple[str, ...] = ()
    """It takes these fields of the `Context` too, and so runs on the outermost graph alone."""


class Context(NamedTuple):
    """This is what a pass may need to know beside the graph."""

    varying: Sequence[Variable] = ()
    """These are the inputs that change on the device."""
    differentiated: bool = False
    shapes: Shapes | None = None
    """This gives the shapes of variables, if the data is known."""


_CHECK, _LOG, _LINK = (CheckParameterValue,), (ps.Log, ps.Log1p), tuple(links.ENDS)

AS_WRITTEN = (
    Pass("python_ops", "value", python_ops.unfolded),
    Pass("matrix_densities", "value", matrices.with_own_densities),
    Pass("exact_draws", "draws", draws.with_exact_draws),
    Pass("links_out_of_loops", "value", links.out_of_inner_graphs),
    Pass("far_tails", "value", tails.with_stable_tails, [_CHECK + _LOG]),
    Pass("families", "value", families.with_stable_families, [_CHECK]),
    Pass("gamma_ratios", "value", gammas.with_stable_ratios, [(GammaLn,)]),
    Pass("closed_supports", "value", supports.with_closed_supports, [(ps.IsNan,)]),
    Pass("zero_sums", "value", zero_sums.with_tolerant_checks, [_CHECK, (ps.Abs,)]),
    Pass("literals", "value", literals.in_double),
    Pass("distances", "value", distances.with_distances_from_differences, [(ps.Add, ps.Sub)]),
)
"""These need the formulas as PyMC and the user wrote them. A second run changes nothing."""

LATER = (
    Pass("fixed_shapes", "value", with_fixed_shapes, reads=("varying", "differentiated")),
    Pass("canonical_form", "form", sweeps.canonical),
    Pass("canonical_links", "value", sweeps.canonical, [_LINK, _LOG]),
    Pass("logs_of_links", "value", links.with_stable_logs, [_LINK, _LOG]),
    Pass("zero_weights", "gradient", zero_weights.with_guards, [(*_LOG, LogSumExp, LogAddExp)]),
    Pass("zero_roots", "gradient", roots.with_guards, [(ps.Sqrt, ps.Pow)]),
    Pass("zero_factors", "gradient", products.with_guards, [(CumOp,)]),
    Pass("data_first", "value", offsets.with_data_first, [(ps.Sub,)]),
    Pass("shared_branches", "speed", branches.with_shared_work, reads=("varying",)),
    Pass("covariance_gradient", "speed", covariances.direct, reads=("varying", "shapes")),
    Pass("sufficient_statistics", "speed", least_squares.summaries, reads=("varying", "shapes")),
)


class Purpose(NamedTuple):
    """A purpose says how a graph is prepared."""

    kinds: tuple[Kind, ...] = VALUE
    """These passes run. None need run on what `passed` has given, or on its gradient."""
    checks: Literal["reject", "ignore", "raise"] = "reject"
    """A failed check of a parameter gives minus infinity, is left out, or raises an error."""
    thorough: bool = True
    """Whether all of PyTensor's default rewrites run, or only those that the lowering needs."""
    name: Hashable = None
    """This must tell apart all that the `derive` of `prepare` may do."""


class Passed(NamedTuple):
    """These are the outputs of a graph, and the names of the passes that have changed it."""

    outputs: Outputs
    names: tuple[str, ...]


_CHECK_REWRITES = {
    "reject": ["local_check_parameter_to_ninf_switch"],
    "ignore": ["local_remove_check_parameter"],
    "raise": [],
}


def prepare(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    purpose: Purpose,
    derive: Callable[[Outputs], Outputs] = list,
) -> FunctionGraph:
    """Make the graph to lower, which takes `inputs` and then the shared variables that it reads.

    `derive` is given the outputs after the passes, and may differentiate them, for instance.
    """
    outputs = [*map(as_tensor, outputs)]
    if cuts := {variable: variable.type(variable.name) for variable in inputs if variable.owner}:
        outputs = graph_replace(outputs, cuts, strict=False)
        inputs = [cuts.get(variable, variable) for variable in inputs]

    def build() -> FunctionGraph:
        results = [*map(as_tensor, derive(passed(inputs, outputs, purpose.kinds).outputs))]
        including = _CHECK_REWRITES[purpose.checks]
        return rewritten(inputs, results, including=including, thorough=purpose.thorough)

    return remembered(purpose, inputs, outputs, build)


def passed(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    kinds: Sequence[Kind],
    shapes: Shapes | None = None,
) -> Passed:
    """Apply the passes of some kinds, for a caller that reads or differentiates the result."""
    context = Context(inputs, "gradient" in kinds, shapes)
    with GRAPH_WORK:
        early = _run(AS_WRITTEN, kinds, list(outputs), context)
        late = _run(LATER, kinds, early.outputs, context)
    return Passed(late.outputs, early.names + late.names)


def plain_density(inputs: Sequence[Variable], logp: Variable) -> Variable:
    """Apply the passes but those for speed to a sum of terms, or recall what that has given.

    A model's terms have been through `as_written` already.
    """

    def build() -> FunctionGraph:
        outputs = _run(LATER, DENSITY, [logp], Context(inputs, True)).outputs
        return FunctionGraph(outputs=outputs, copy_inputs=False)

    return remembered("plain", inputs, [logp], build).outputs[0]


def as_written(outputs: Sequence[Variable], kinds: Sequence[Kind] = VALUE) -> Outputs:
    """Apply the first passes alone, ahead of a step that would hide the formulas from them."""
    with GRAPH_WORK:
        return _run(AS_WRITTEN, kinds, list(outputs), Context()).outputs


def merged(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Outputs:
    """Fix the shapes and merge equal nodes, but keep the checks and supports in sight."""
    fixed = with_fixed_shapes(list(outputs), inputs)
    with GRAPH_WORK:
        return rewrite_graph(fixed, ("lower_xtensor", "merge"), clone=True)


def as_tensor(variable: Variable) -> Variable:
    """Drop the named dimensions of a variable that has them."""
    is_named = hasattr(variable.type, "dims")
    return pt.as_tensor(variable, allow_xtensor_conversion=True) if is_named else variable


def _run(
    table: Sequence[Pass], kinds: Sequence[Kind], outputs: Outputs, context: Context | None
) -> Passed:
    """Apply passes in their order, and then inside the inner graphs, which have no context."""
    names: list[str] = []
    if not any(each.kind in kinds for each in table):
        return Passed(outputs, ())
    present = _types_of_ops(outputs)
    for each in table:
        is_done = each.name == "canonical_links" and "canonical_form" in names
        if each.kind not in kinds or is_done or (each.reads and context is None):
            continue
        if all(any(issubclass(kind, group) for kind in present) for group in each.needs):
            changed = each.apply(outputs, **{name: getattr(context, name) for name in each.reads})
            if changed != outputs:
                outputs, present = changed, _types_of_ops(changed)
                names.append(each.name)
    inner = [kind for kind in kinds if kind in GRADIENT]
    if inner:
        outputs = sweeps.within(outputs, lambda body: _run(table, inner, body, None).outputs)
    return Passed(outputs, tuple(names))


def _types_of_ops(outputs: Outputs) -> set[type]:
    return {type(getattr(node.op, "scalar_op", node.op)) for node in toposort(outputs)}
