"""Evaluate a recipe at many earlier draws."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from leapjet.backend import memory
from leapjet.backend.precision import Precision
from leapjet.errors import DataError, PrecisionError
from leapjet.lowering.boundary import is_rng
from leapjet.lowering.program import BoundFunction
from leapjet.model import batches
from leapjet.model.data import ModelData
from leapjet.model.forward.recipes import Recipe
from leapjet.model.forward.stored import PosteriorDraws, check_dims
from leapjet.model.graphs import ModelGraphs
from leapjet.model.single_precision import OTHERWISE, large_data, warn_of_lost_digits

THINNING = "Thin the draws, as with fit.isel(draw=slice(None, None, 10))"


@dataclass(frozen=True)
class ForwardEvaluator:
    """An evaluator runs a model's recipes on one device, with one data set."""

    graphs: ModelGraphs
    data: ModelData
    device: jax.Device
    precision: Precision

    def bind(self, recipe: Recipe, shapes: Sequence[tuple[int, ...]]) -> BoundFunction:
        """Trace a recipe for one draw, whose given variables have these shapes."""
        forms = [
            jax.ShapeDtypeStruct(shape, self.precision.dtype(variable.type.dtype))
            for variable, shape in zip(recipe.given, shapes, strict=True)
        ]
        keys = [
            jax.ShapeDtypeStruct((), jax.random.key_dtype("threefry2x32"))
            for variable in recipe.graph.inputs
            if is_rng(variable) and not hasattr(variable, "get_value")
        ]
        return self.data.bind(self.graphs.program(recipe.graph, self.precision), forms + keys)

    def run(
        self,
        recipe: Recipe,
        draws: PosteriorDraws,
        seed: np.random.SeedSequence,
        advance: Callable[[int], None] = lambda count: None,
        fewer: str = THINNING,
        resizable: bool = False,
    ) -> dict[str, np.ndarray]:
        """Evaluate a recipe at every draw, and raise at the first batch in which a check fails.

        `advance` is told of each batch's size, and `fewer` is the advice if memory is short. With
        `resizable`, a given variable may keep a length that its dimension no longer has.
        """
        if not recipe.names:
            return {}
        values = [draws.array(variable) for variable in recipe.given]
        bound = self._checked(recipe, [v.shape[len(draws.shape) :] for v in values], resizable)
        outputs = zip(recipe.names, bound.trace.outputs, recipe.dtypes, strict=True)
        forms = {name: (draws.shape + form.shape, dtype) for name, form, dtype in outputs}
        way_out = f"{fewer}, or choose fewer variables with var_names."
        results = memory.allocate(forms, batches.BUDGET_BYTES, way_out)
        filling = batches.Batches(bound, self.device).fill(
            [*results.values()], values, draws.shape, seed.generate_state(4)
        )
        with closing(filling):
            for faults in filling:
                if faults.any():
                    bound.trace.raise_for(faults[faults > 0][0])
                advance(len(faults))
        if not self.precision.is_full and 0 not in draws.shape:
            self._check_rounding(recipe, values, results, len(draws.shape))
        return results

    def _checked(
        self, recipe: Recipe, shapes: list[tuple[int, ...]], resizable: bool
    ) -> BoundFunction:
        def check_shapes() -> None:
            for variable, shape in zip(recipe.given, shapes, strict=True):
                check_dims(self.graphs.model, self.data, variable.name, shape)

        if not resizable:
            check_shapes()
        try:
            bound = self.bind(recipe, shapes)
        except DataError:
            check_shapes()
            raise
        error = None if self.precision.is_full else large_data(self.graphs.model, self.data, bound)
        if error:
            raise error
        return bound

    def _check_rounding(
        self,
        recipe: Recipe,
        values: list[np.ndarray],
        results: dict[str, np.ndarray],
        leading_axes: int,
    ) -> None:
        """Compute the last draw again in float64, or if it is random look at the draws' digits."""
        if any(map(is_rng, recipe.graph.inputs)):
            if self.precision.name == "float32":
                warn_of_lost_digits(results, leading_axes)
            return
        last: Any = (*[-1] * leading_axes, ...)
        exact = self.data.evaluate(recipe.graph, [value[last] for value in values])
        for (name, result), expected in zip(results.items(), exact, strict=True):
            finite = np.isfinite(expected)
            slack = 0.05 + 1e-3 * np.abs(expected[finite], dtype=float).max(initial=0)
            if result.dtype.kind in "fiu" and not np.allclose(
                result[last][finite], expected[finite], 0, slack
            ):
                raise PrecisionError(
                    f"With precision='{self.precision.name}', '{name}' differs from its value in "
                    f"float64.\nRescale its data, or add jitter to its covariance. {OTHERWISE}"
                )
