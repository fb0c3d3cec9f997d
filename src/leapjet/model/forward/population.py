"""Draws from the prior on the unconstrained scale, with which SMC begins."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from pymc.distributions.distribution import PartialObservedRV

from leapjet.backend.devices import with_float64
from leapjet.backend.precision import Precision
from leapjet.errors import ArgumentError, CallError, LeapjetError, UnsupportedError, quoted
from leapjet.lowering.random import IMPROPER
from leapjet.model.batches import Batches
from leapjet.model.data import ModelData
from leapjet.model.forward import recipes
from leapjet.model.forward.evaluator import ForwardEvaluator
from leapjet.model.graphs import ModelGraphs


def refuse_unsuitable_priors(graphs: ModelGraphs) -> None:
    """Raise for a model whose particles cannot begin from its prior, or move by gradients."""
    model = graphs.model
    if graphs.discrete:
        raise UnsupportedError(
            "sample_smc moves particles by gradients, but the model has the discrete "
            f"{quoted(value.name for value in graphs.discrete)}. Sum them out of the model, as "
            "pm.Mixture does, or use pm.sample_smc."
        )
    if improper := [rv.name for rv in model.free_RVs if isinstance(rv.owner.op, IMPROPER)]:
        raise UnsupportedError(
            f"The prior of {quoted(improper)} is improper, so it has no draws for sample_smc to "
            "begin from, and the model has no marginal likelihood. Give it a proper prior."
        )
    for rv in model.free_RVs:
        if isinstance(rv.owner.op, PartialObservedRV) and rv.owner.op.ndim_supp:
            raise UnsupportedError(
                f"'{rv.name}' holds missing entries of a multivariate observation, to which PyMC "
                "gives no prior of their own. Drop the incomplete rows, or use leapjet.sample."
            )


class PriorDraws:
    """This draws every value variable in float64, since a vague prior overflows float32."""

    def __init__(
        self, graphs: ModelGraphs, data: ModelData, device: jax.Device, precision: Precision
    ) -> None:
        device, precision = with_float64(device, precision)
        evaluator = ForwardEvaluator(graphs, data, device, precision)
        self.batches = Batches(evaluator.bind(recipes.unconstrained_prior(graphs), []), device)

    def __call__(
        self, count: int, seed: np.ndarray, first: int
    ) -> tuple[list[np.ndarray], LeapjetError | None]:
        """Give the draws numbered from `first`, and an error if every one of them met one.

        A draw that meets an invalid parameter is NaN.
        """
        values, faults = self.batches.whole([], (count,), seed, first)
        for value in values:
            value[faults > 0] = np.nan
        return values, self.batches.bound.trace.errors[faults[0] - 1] if faults.all() else None


def given_populations(
    start: Any, forms: Mapping[str, jax.ShapeDtypeStruct], chains: int, count: int
) -> list[list[np.ndarray]]:
    """Read `start`, which holds a population for all chains, or a list with one for each."""
    starts = start if isinstance(start, list | tuple) else [start] * chains
    if len(starts) != chains:
        raise ArgumentError(
            f"start has {len(starts)} entries for {chains} chains. Give one for each chain, a "
            f"single dict, or chains={len(starts)}."
        )
    if not all(isinstance(each, Mapping) for each in starts):
        raise CallError("start takes a dict of arrays, or a list with one for each chain.")
    return [
        [_given(each, name, (count, *form.shape)) for name, form in forms.items()]
        for each in starts
    ]


def _given(start: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> np.ndarray:
    wanted = f"start needs an array of shape {shape} for '{name}', with a row for each draw"
    if name not in start:
        raise ArgumentError(f"{wanted}. Key it like model.initial_point().")
    try:
        array = np.ma.filled(np.ma.asarray(np.asanyarray(start[name]), float), np.nan)
    except (TypeError, ValueError):
        raise ArgumentError(f"{wanted}, but holds something other than numbers.") from None
    if not array.ndim or array[: shape[0]].shape != shape:
        raise ArgumentError(f"{wanted}, but holds one of shape {array.shape}.")
    if not np.isfinite(array).all():
        raise ArgumentError(f"{wanted}, but holds entries that are not finite.")
    return array[: shape[0]]
