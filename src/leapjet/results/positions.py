"""The result of a method that ends with all its positions at once, such as an optimiser or SMC."""

import warnings
from collections.abc import Sequence

import numpy as np
import xarray as xr

from leapjet.inference.draws import Draws
from leapjet.model.forward.evaluator import ForwardEvaluator
from leapjet.model.forward.stored import from_group
from leapjet.results import groups
from leapjet.results.layout import ResultLayout


def as_draws(positions: np.ndarray, discrete: Sequence[np.ndarray] = ()) -> Draws:
    """Wrap positions of shape (chain, draw, entry) as draws without statistics."""
    return Draws(positions, None, tuple(discrete), np.empty((*positions.shape[:2], 0)))


def variables_at(layout: ResultLayout, draws: Draws) -> dict[str, np.ndarray]:
    """Compute the variables of the result, as (chain, draw, ...)."""
    found = layout.outputs.of(draws, layout.config.output_seed.generate_state(4), 0)
    if found.faults:
        warnings.warn(
            f"The Deterministics are NaN in {found.faults} draws, where a check failed: "
            f"{found.error}",
            stacklevel=4,
        )
    return found.arrays


def posterior_tree(layout: ResultLayout, arrays: dict[str, np.ndarray]) -> xr.DataTree:
    """Make the posterior, the groups of the model's data, and the log densities asked for."""
    target, labels = layout.target, layout.labels
    model = target.graphs.model
    fit = xr.DataTree.from_dict({"posterior": labels.dataset(arrays), **labels.data_groups()})
    fit["posterior"].attrs.update(device=str(target.device), precision=target.precision.name)
    evaluator = ForwardEvaluator(target.graphs, target.data, target.device, target.precision)
    for group, recipe in layout.log_densities.items():
        draws = from_group(fit.children["posterior"], ("chain", "draw"), model)
        densities = evaluator.run(recipe, draws, np.random.SeedSequence(0))
        fit[group] = groups.pointwise(model, densities, draws.coords, labels.resized)
    return fit
