"""A recipe, run for all stored draws."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import jax
import numpy as np
from pytensor.tensor.random.type import RandomType

from leapjet.errors import DataError
from leapjet.model import batches, memory
from leapjet.model.forward.recipes import Recipe
from leapjet.model.forward.stored import Stored, check_dims
from leapjet.model.graphs import Graphs
from leapjet.precision import Precision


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
        forms: list[Any] = [
            jax.ShapeDtypeStruct(value.shape[len(stored.shape) :], precision.dtype(v.type.dtype))
            for v, value in zip(recipe.given, self._values, strict=True)
        ]

        def check_shapes() -> None:
            for variable, form in zip(recipe.given, forms, strict=True):
                check_dims(graphs.model, variable.name, form.shape)

        if not resizable:
            check_shapes()
        keys = [
            jax.ShapeDtypeStruct((), jax.random.key_dtype("threefry2x32"))
            for variable in recipe.graph.inputs
            if isinstance(variable.type, RandomType) and not hasattr(variable, "get_value")
        ]
        try:
            bound = graphs.bind(recipe.graph, forms + keys, precision, device.platform)
        except DataError:
            check_shapes()
            raise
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
