"""Whether single precision serves a model: its density beside float64's on the host.

Only the spread of the error matters, since a constant cancels. A smooth error of spread `s` moves
the posterior by `s` standard deviations; a rough one also lowers the acceptance rate.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import scipy.optimize
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors, toposort

from leapjet.backend import executables
from leapjet.errors import LeapjetError, PrecisionError, quoted
from leapjet.lowering import function as calling
from leapjet.lowering.host import as_host
from leapjet.lowering.program import Bound
from leapjet.lowering.rows import factorises
from leapjet.lowering.walk import Walk
from leapjet.model.graphs import Graphs, shared_value
from leapjet.target.flat import Layout, flat_density, shared_inputs

LARGEST_ERROR = 0.1
POINTS = 12
CLIMBING_STEPS = 200
# Beyond this, float32 skips whole numbers.
LARGEST_WHOLE = 2**24
# A term this far below zero, on average, marks a point far from the posterior.
FAR_DENSITY = 30
OTHERWISE = "Or use precision='float64', which on a Mac needs device='cpu'."

type Place = tuple[np.ndarray, Sequence[np.ndarray]]
"""A position, and the discrete values."""


def _largest(array: Any) -> float:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiu":
        return 0
    sizes = np.abs(array.astype(float))
    return sizes.max(initial=0, where=np.isfinite(sizes))


def large_data(graphs: Graphs, bound: Bound) -> PrecisionError | None:
    """The error for data that reaches the device as float32 without its last digits."""
    slots = [
        slot
        for slot, argument in zip(bound.trace.slots, bound.arguments, strict=True)
        if slot.dtype == np.float32 and (_largest(argument) > LARGEST_WHOLE)
    ]
    if not slots:
        return None
    model, names = graphs.model, frozenset[str]().union(*(slot.names for slot in slots))
    for owner in (*model.basic_RVs, *model.potentials, *model.deterministics):
        roots = [owner, model.rvs_to_values.get(owner, owner)]
        for variable in ancestors(roots, set(model.basic_RVs) - {owner}):
            if variable.owner or (variable.name and variable.name not in names):
                continue
            value: Any = variable.data if isinstance(variable, Constant) else None
            value = variable.get_value(borrow=True) if hasattr(variable, "get_value") else value
            if (size := _largest(value)) > LARGEST_WHOLE and (variable.name or value.size > 1):
                name = f"'{variable.name}'" if variable.name else f"The data of '{owner.name}'"
                return PrecisionError(
                    f"{name} holds values up to {size:.4g}, and beyond 2**24 float32 skips whole "
                    "numbers.\nSubtract an origin or count in larger units, such as days since "
                    f"the first timestamp. {OTHERWISE}"
                )
    return None


class Comparison:
    """For the data as it is when this is made."""

    def __init__(self, graphs: Graphs, layout: Layout, bound: Bound, device: jax.Device) -> None:
        self._graphs, self._layout, self._bound, self._device = graphs, layout, bound, device
        self._terms = graphs.terms()
        shared = shared_inputs(list(self._terms.values()))
        self._data = {variable: shared_value(variable, {}) for variable in shared}
        self._plain = graphs.density(gradient=False)
        self._large = None if "rounding" in bound.passed else large_data(graphs, bound)

    def _lowered(self, place: Place) -> Any:
        trace, layout, bound = self._bound.trace, self._layout, self._bound

        def density(arguments: Any, position: jax.Array, discrete: Any) -> Any:
            return flat_density(trace, layout, arguments, position, discrete)

        with bound.precision.scope():
            operands = (bound.arguments, *self._rounded(place))
            return executables.lower(density, operands, self._device)

    def _rounded(self, place: Place) -> Place:
        forms = self._layout.forms[self._layout.n_continuous :]
        discrete = [np.asarray(v, form.dtype) for v, form in zip(place[1], forms, strict=True)]
        return np.asarray(place[0], self._bound.precision.real), discrete

    def on_device(self, place: Place) -> tuple[float, np.ndarray]:
        """The log density as the sampler sees it, or NaN, and the gradient."""
        bound, key = self._bound, ("density", self._device)
        with bound.precision.scope():
            if key not in bound.trace.programs:
                compiled = executables.executable(self._lowered(place), self._device)
                bound.trace.programs[key] = compiled
            results = bound.trace.programs[key](bound.on(self._device), *self._rounded(place))
        logp, gradient, *residue = (np.asarray(result, float) for result in results)
        usable = np.isfinite(logp) and np.isfinite(gradient).all()
        return float(logp + sum(residue)) if usable else np.nan, gradient

    def _on_host(self, graph: FunctionGraph, place: Place) -> list[np.ndarray]:
        values = self._layout.unflatten(np.asarray(place[0], float), place[1])
        values += [self._data[variable] for variable in graph.inputs[len(values) :]]
        try:
            return Walk().run(graph, [*map(as_host, graph.inputs, values)])
        except LeapjetError:
            return [np.asarray(np.nan)] * len(graph.outputs)

    def _exact(self, place: Place) -> float:
        return float(self._on_host(self._plain, place)[0])

    def before_run(self, starts: Iterable[Place]) -> None:
        """Raise for an error that shows near a mode, which a short climb from a start finds."""
        if "rounding" in self._bound.passed:
            return
        if self._large:
            raise self._large
        tried = []
        for start in starts:
            if np.isfinite(self.on_device(start)[0]):
                self._around(self._climbed(start))
                self._bound.passed.add("rounding")
                return
            tried.append(start)
        # If float64 finds no start either, the run will say why.
        graph = self._graphs.density(gradient=True)
        for start in tried[:3]:
            if all(np.isfinite(part).all() for part in self._on_host(graph, start)):
                raise self._explained([start])

    def _climbed(self, start: Place) -> Place:
        position, discrete = np.asarray(start[0], float), start[1]
        best: list[Any] = [self.on_device(start)[0], position]

        def cost(x: np.ndarray) -> tuple[float, np.ndarray]:
            logp, gradient = self.on_device((x, discrete))
            if np.isnan(logp):
                return 1e3 + 2 * abs(best[0]), np.zeros_like(x)
            best[:] = (logp, x.copy()) if logp > best[0] else best
            return -logp, -gradient

        # A hierarchy's mode is at a scale of zero, where no draw goes and no precision suffices.
        model, layout = self._graphs.model, self._layout
        free = [
            np.full(form.size, model.rvs_to_transforms[model.values_to_rvs[value]] is None)
            for value, form in zip(self._graphs.continuous, layout.forms, strict=False)
        ]
        if position.size:
            reach = np.where(np.concatenate(free), np.inf, 6)
            bounds = scipy.optimize.Bounds(position - reach, position + 2 * reach)
            options = {"maxfun": CLIMBING_STEPS, "ftol": 1e-10}
            scipy.optimize.minimize(
                cost, position, (), "L-BFGS-B", True, bounds=bounds, options=options
            )
        return best[1], discrete

    def _around(self, top: Place) -> None:
        (position, discrete), rng = top, np.random.default_rng(0)
        level, reach = self.on_device(top)[0], np.abs(position) + 0.1
        direction = rng.normal(size=position.shape)
        for _ in range(10):
            reach = reach / 4
            if abs(self.on_device((position + reach * direction, discrete))[0] - level) < 2:
                break
        places = []
        for _ in range(POINTS):
            moved = position + reach * rng.normal(size=position.shape)
            # A narrow peak may be narrower than the posterior, so only large positions round here.
            rounded = self._rounded((moved, discrete))[0]
            places.append((np.where(np.abs(moved) > 1e4, moved, rounded), discrete))
        entries = sum(argument.size for argument in self._bound.arguments) + position.size + 10
        far = level < -FAR_DENSITY * entries
        self._judge(places, 1e-5 * abs(level) + 1 if far else 2 * LARGEST_ERROR)

    def at_draws(self, positions: np.ndarray, discrete: Sequence[np.ndarray]) -> None:
        """Raise for an error that shows at these draws, which are (chain, draw, ...)."""
        rng, (chains, draws) = np.random.default_rng(0), positions.shape[:2]
        numbers = np.linspace(0, chains * draws - 1, min(4 * POINTS, chains * draws)).astype(int)
        picks = [divmod(number, draws) for number in numbers.tolist()]
        places = [(positions[at].astype(float), [v[at] for v in discrete]) for at in picks]
        # Each draw stands for all the positions that round to it.
        widths = [np.spacing(np.abs(positions[at])) for at in picks]
        blurred = [
            (x + width * rng.uniform(-0.5, 0.5, x.shape), values)
            for (x, values), width in zip(places, widths, strict=True)
        ]
        self._judge(blurred[:: max(len(places) // POINTS, 1)], LARGEST_ERROR)
        # Chains cannot enter a region where only float32 fails, so look beyond them.
        centres = positions.mean(axis=1, dtype=float)
        for (x, values), (chain, _) in zip(places, picks, strict=True):
            beyond = x + 0.5 * (x - centres[chain]), values
            if np.isnan(self.on_device(beyond)[0]) and (
                self._exact(beyond) > self._exact((x, values)) - 5 - x.size
            ):
                raise self._explained([beyond])

    def _judge(self, places: Sequence[Place], limit: float) -> None:
        exact = np.array([*map(self._exact, places)])
        inside = np.isfinite(exact)
        places = [place for place, kept in zip(places, inside, strict=True) if kept]
        errors = np.array([self.on_device(place)[0] for place in places]) - exact[inside]
        if places and not errors.std() <= limit:
            raise self._explained(places, errors.std())

    def _explained(self, places: Sequence[Place], spread: float = np.nan) -> PrecisionError:
        graphs, precision = self._graphs, self._bound.precision
        totals = graphs.fixed([term.sum() for term in self._terms.values()])
        graph = graphs.rewrite(graphs.unknowns, totals)
        bound = graphs.bind(graph, self._layout.forms, precision, self._data)
        errors = []
        for place in places:
            values = self._layout.unflatten(*self._rounded(place))
            found, _ = calling.call(bound, values, self._device)
            with np.errstate(invalid="ignore"):
                errors.append(np.array(found, float) - self._on_host(graph, place))
        with np.errstate(invalid="ignore"):
            sizes = np.std(errors, axis=0) if len(places) > 1 else np.abs(errors[0])
        owner = list(self._terms)[np.nan_to_num(sizes, nan=np.inf).argmax()]
        fact = (
            f"rounding changes the log density of '{owner.name}' by about {spread:.2g}, where "
            f"{LARGEST_ERROR} can be borne"
            if np.isfinite(spread)
            else f"the log density of '{owner.name}', or its gradient, is finite only in float64"
        )
        return PrecisionError(
            f"precision='{precision.name}' would give a wrong posterior: {fact}.\n"
            f"{self._advice(owner, places[0])} {OTHERWISE}"
        )

    def _advice(self, owner: Variable, place: Place) -> str:
        term, graphs = self._terms[owner], self._graphs
        if any(map(factorises, toposort([term]))):
            return (
                "A covariance or linear system in it is ill-conditioned: add jitter or noise to "
                "its diagonal."
            )
        position, gradient = self._rounded(place)[0], self.on_device(place)[1]
        steps = self._layout.unflatten(np.abs(gradient * np.spacing(position)), ())
        pairs = zip(graphs.continuous, steps, strict=True)
        coarse = [graphs.model.values_to_rvs[v].name for v, s in pairs if (s > LARGEST_ERROR).any()]
        if coarse:
            return f"Centre {quoted(coarse)} near zero: float32's steps are too wide at that size."
        used = set(ancestors([term]))
        data = [variable.name for variable in graphs.model.data_vars if variable in used]
        rows = "; for millions of rows, try precision='mixed'" * (position.dtype == np.float32)
        return f"Centre and rescale {quoted(data) if data else 'its data'}{rows}."
