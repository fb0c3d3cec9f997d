"""From the sampler's draws to the variables that the user asked for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from leapjet.backend.devices import with_float64
from leapjet.errors import LeapjetError, UnsupportedError
from leapjet.inference.draws import Draws
from leapjet.model.batches import Batches
from leapjet.model.graphs import ModelGraphs, chosen_variables
from leapjet.target.target import Target


def chosen_names(graphs: ModelGraphs, var_names: Any) -> list[str]:
    """Name the free variables and Deterministics that are to be kept, in the model's order."""
    variables = graphs.model.unobserved_RVs
    if var_names is None:
        return [variable.name for variable in variables]
    wanted = chosen_variables(graphs.model, "var_names", var_names, variables)
    return [variable.name for variable in variables if variable in wanted]


class OutputValues(NamedTuple):
    """The user's variables at some draws, as (chain, draw, ...)."""

    arrays: dict[str, np.ndarray]
    faults: int = 0
    """How many draws failed a check. Their Deterministics are NaN, so that the run is not lost."""
    error: LeapjetError | None = None


class Outputs:
    """Computes the named variables from draws, in float64 whatever the precision of the sampler.

    A Deterministic may overflow float32, or lose its digits there, where the density does not. It
    is traced at once, so that one that cannot run fails before sampling.
    """

    def __init__(self, target: Target, names: Sequence[str]) -> None:
        graphs, coordinates = target.graphs, target.coordinates
        self._coordinates = coordinates
        self._deterministics = {variable.name for variable in graphs.model.deterministics}
        self._computed = tuple(name for name in names if name not in coordinates.names)
        device, precision = with_float64(target.device, target.precision)
        inputs = [
            jax.ShapeDtypeStruct(form.shape, precision.dtype(value.type.dtype))
            for form, value in zip(coordinates.forms, graphs.value_vars, strict=True)
        ]
        forms = dict(zip(coordinates.names, inputs, strict=True))
        self.batches: Batches | None = None
        if self._computed:
            try:
                program = graphs.program(graphs.general.constrained(self._computed), precision)
                bound = target.data.bind(program, inputs)
            except UnsupportedError as error:
                raise UnsupportedError(
                    f"{error}\nOr leave the Deterministic out, with var_names."
                ) from None
            self.batches = Batches(bound, device)
            forms.update(zip(self._computed, bound.trace.outputs, strict=True))
        self.forms = {name: forms[name] for name in names}

    def compile(self) -> None:
        """Compile ahead of the first draws."""
        if self.batches:
            self.batches.compile()

    def of(self, draws: Draws, seed: np.ndarray, first: int) -> OutputValues:
        """Compute the variables at draws whose numbers begin at `first`."""
        values = self._coordinates.to_model(draws.position, draws.discrete)
        found = dict(zip(self._coordinates.names, values, strict=True))
        count, error = 0, None
        if self.batches:
            chains = len(draws.position)
            by_draw = [value.swapaxes(0, 1) for value in values]
            shape = (draws.length, chains)
            results, faults = self.batches.whole(by_draw, shape, seed, first * chains)
            if count := int(np.count_nonzero(faults)):
                error = self.batches.bound.trace.errors[faults.max() - 1]
            for name, result in zip(self._computed, results, strict=True):
                if count and name in self._deterministics:
                    result = result if result.dtype.kind in "fc" else result.astype(float)
                    result[faults > 0] = np.nan
                found[name] = result.swapaxes(0, 1)
        arrays = {
            name: found[name].astype(np.result_type(found[name], form.dtype), copy=False)
            for name, form in self.forms.items()
        }
        return OutputValues(arrays, count, error)
