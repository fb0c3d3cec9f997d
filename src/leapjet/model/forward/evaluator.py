"""Evaluate a recipe at many earlier draws."""

import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from leapjet.backend import memory
from leapjet.backend.precision import Precision
from leapjet.errors import DataError, LeapjetError, PrecisionError
from leapjet.lowering.boundary import is_rng
from leapjet.lowering.program import BoundFunction
from leapjet.model import batches
from leapjet.model.data import ModelData
from leapjet.model.forward.recipes import Recipe
from leapjet.model.forward.stored import PosteriorDraws, check_dims
from leapjet.model.forward.validity import with_masks
from leapjet.model.graphs import ModelGraphs
from leapjet.model.single_precision import OTHERWISE, large_data, warn_of_lost_digits

THINNING = "Thin the draws, as with fit.isel(draw=slice(None, None, 10))"
MASKING = '\nOr pass invalid="mask", which gives NaN where a draw is invalid and keeps the rest.'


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
        invalid: str | None = None,
    ) -> dict[str, np.ndarray]:
        """Evaluate a recipe at every draw, and raise at the first batch in which a check fails.

        `advance` is told of each batch's size, and `fewer` is the advice if memory is short. With
        `resizable`, a given variable may keep a length that its dimension no longer has. `invalid`
        is the user's argument, if the call has it: "mask" gives NaN in place of that error.
        """
        if not recipe.names:
            return {}
        values = [draws.array(variable) for variable in recipe.given]
        shapes = [value.shape[len(draws.shape) :] for value in values]
        way_out = f"{fewer}, or choose fewer variables with var_names."
        bound = self._checked(recipe, shapes, resizable)
        results = _room(recipe, bound, draws.shape, way_out)
        error = None
        with closing(self._fill(bound, results, values, draws, seed)) as filling:
            done = 0
            for faults in filling:
                if faults.any():
                    error = bound.trace.errors[faults[faults > 0][0] - 1]
                    break
                done += len(faults)
                advance(len(faults))
        if error is None:
            if not self.precision.is_full and 0 not in draws.shape:
                self._check_rounding(recipe, values, results, len(draws.shape))
            return results
        if invalid != "mask":
            raise type(error)(f"{error}{MASKING if invalid else ''}")
        # Masks take a second program, which is compiled only now that they are known to be needed.
        del results
        bound = self.bind(self._with_masks(recipe), shapes)
        results = _room(self._with_masks(recipe), bound, draws.shape, way_out)
        codes: set[int] = set()
        with closing(self._fill(bound, results, values, draws, seed)) as filling:
            for faults in filling:
                codes.update(faults[faults > 0].tolist())
                advance(max(len(faults) - done, 0))
                done = max(done - len(faults), 0)
        causes = [bound.trace.errors[code - 1] for code in sorted(codes)]
        results = _masked(results, recipe.names, len(draws.shape), causes, way_out)
        if self.precision.is_single:
            warn_of_lost_digits(results, len(draws.shape))
        return results

    def _with_masks(self, recipe: Recipe) -> Recipe:
        return recipe._replace(
            graph=self.graphs.cached(("masks", recipe.graph), lambda: with_masks(recipe.graph)),
            names=[*recipe.names, *map(_mask_of, recipe.names)],
            dtypes=[*recipe.dtypes, *[np.dtype(bool)] * len(recipe.names)],
        )

    def _fill(
        self,
        bound: BoundFunction,
        results: dict[str, np.ndarray],
        values: list[np.ndarray],
        draws: PosteriorDraws,
        seed: np.random.SeedSequence,
    ) -> Generator[np.ndarray]:
        return batches.Batches(bound, self.device).fill(
            [*results.values()], values, draws.shape, seed.generate_state(4)
        )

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
            if self.precision.is_single:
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


def _room(
    recipe: Recipe, bound: BoundFunction, shape: tuple[int, ...], way_out: str
) -> dict[str, np.ndarray]:
    outputs = zip(recipe.names, bound.trace.outputs, recipe.dtypes, strict=True)
    forms = {name: (shape + form.shape, dtype) for name, form, dtype in outputs}
    return memory.allocate(forms, batches.BUDGET_BYTES, way_out)


def _mask_of(name: str) -> str:
    # PyMC allows no slash in a variable's name.
    return f"{name}/mask"


def _masked(
    results: dict[str, np.ndarray],
    names: Sequence[str],
    leading_axes: int,
    causes: Sequence[LeapjetError],
    way_out: str,
) -> dict[str, np.ndarray]:
    """Put NaN where the masks among `results` say, in floats if need be, and give the warning."""
    counts = []
    for name in names:
        mask = results.pop(_mask_of(name))
        if not mask.any():
            continue
        if results[name].dtype.kind not in "fc":
            floats = memory.allocate({name: (mask.shape, np.dtype(float))}, 0, way_out)[name]
            floats[...] = results[name]
            results[name] = floats
        results[name][mask] = np.nan
        draws = mask.any(axis=tuple(range(leading_axes, mask.ndim)))
        count = f"'{name}' is NaN in {draws.sum()} of {draws.size} draws"
        entries = f" ({mask.sum()} of {mask.size} entries)"
        counts.append(count + entries * (mask.size > draws.size))
    if counts:
        reasons = "\n".join(dict.fromkeys(map(str, causes)))
        message = f"{'; '.join(counts)}, where a parameter was invalid.\n{reasons}"
        warnings.warn(message, stacklevel=6)
    return results
