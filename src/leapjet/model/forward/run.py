"""A recipe, run for all stored draws."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import jax
import numpy as np
from pytensor.tensor.random.type import RandomType

from leapjet.backend import memory
from leapjet.backend.precision import Precision
from leapjet.errors import DataError, PrecisionError
from leapjet.lowering.host import as_host
from leapjet.lowering.program import Bound
from leapjet.lowering.walk import Walk
from leapjet.model import batches
from leapjet.model.forward.recipes import Recipe
from leapjet.model.forward.stored import Stored, check_dims
from leapjet.model.graphs import Graphs
from leapjet.target.rounding import OTHERWISE, large_data


def bound_to(
    graphs: Graphs, recipe: Recipe, shapes: Sequence[tuple[int, ...]], precision: Precision
) -> Bound:
    """The recipe traced for one draw, whose stored variables have these shapes."""
    forms = [
        jax.ShapeDtypeStruct(shape, precision.dtype(variable.type.dtype))
        for variable, shape in zip(recipe.given, shapes, strict=True)
    ]
    keys = [
        jax.ShapeDtypeStruct((), jax.random.key_dtype("threefry2x32"))
        for variable in recipe.graph.inputs
        if isinstance(variable.type, RandomType) and not hasattr(variable, "get_value")
    ]
    return graphs.bind(recipe.graph, forms + keys, precision)


class Run:
    """A recipe, traced for the stored draws and for the data as it is now.

    With `resizable`, a stored variable may keep a length that its dimension no longer has.
    """

    def __init__(
        self,
        graphs: Graphs,
        recipe: Recipe,
        stored: Stored,
        device: jax.Device,
        precision: Precision,
        *,
        resizable: bool = False,
    ) -> None:
        self._recipe, self._shape = recipe, stored.shape
        self._values = [stored.array(variable) for variable in recipe.given]
        shapes = [value.shape[len(stored.shape) :] for value in self._values]

        def check_shapes() -> None:
            for variable, shape in zip(recipe.given, shapes, strict=True):
                check_dims(graphs.model, variable.name, shape)

        if not resizable:
            check_shapes()
        try:
            bound = bound_to(graphs, recipe, shapes, precision)
        except DataError:
            check_shapes()
            raise
        if not precision.is_full and (error := large_data(graphs, bound)):
            raise error
        self._batches = batches.Batches(bound, device)

    def allocate(self, way_out: str) -> dict[str, np.ndarray]:
        recipe, outputs = self._recipe, self._batches.bound.trace.outputs
        forms = {
            name: (self._shape + form.shape, dtype)
            for name, form, dtype in zip(recipe.names, outputs, recipe.dtypes, strict=True)
        }
        return memory.allocate(forms, batches.BUDGET_BYTES, way_out)

    def fill(
        self,
        results: dict[str, np.ndarray],
        seed: np.random.SeedSequence,
        advance: Callable[[int], None],
    ) -> None:
        """Raises at the first batch in which a check fails."""
        work = self._batches.fill(
            [*results.values()], self._values, self._shape, seed.generate_state(4)
        )
        with closing(work):
            for faults in work:
                if faults.any():
                    self._batches.bound.trace.raise_for(faults[faults > 0][0])
                advance(len(faults))
        self._compare_with_host(results)

    def _compare_with_host(self, results: dict[str, np.ndarray]) -> None:
        """Below float64, the last draw of whatever is not random is computed again."""
        graph, bound = self._recipe.graph, self._batches.bound
        last: Any = (*[-1] * len(self._shape), ...)
        random = any(isinstance(variable.type, RandomType) for variable in graph.inputs)
        if bound.precision.is_full or random or 0 in self._shape:
            return
        values = [*(value[last] for value in self._values), *bound.data]
        exact = Walk().run(graph, [*map(as_host, graph.inputs, values)])
        for (name, result), expected in zip(results.items(), exact, strict=True):
            finite = np.isfinite(expected)
            slack = 0.05 + 1e-3 * np.abs(expected[finite], dtype=float).max(initial=0)
            if result.dtype.kind == "f" and not np.allclose(
                result[last][finite], expected[finite], 0, slack
            ):
                raise PrecisionError(
                    f"With precision='{bound.precision.name}', '{name}' differs from its value in "
                    f"float64.\nRescale its data, or add jitter to its covariance. {OTHERWISE}"
                )
