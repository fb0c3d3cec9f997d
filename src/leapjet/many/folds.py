"""Fit a model again without some of its rows, in the way that ArviZ's cross-validation asks."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor
import xarray as xr
from arviz_stats import SamplingWrapper
from pymc.backends.arviz import find_constants, find_observations
from pymc.model.core import BaseModel
from rich.console import Console

from leapjet.config import SampleConfig
from leapjet.errors import ArgumentError, DataError, ModelError, quoted
from leapjet.many import local
from leapjet.model.graphs import ModelGraphs
from leapjet.results.tally import Refits

MOST_LISTED = 5
# `reloo` makes a dimension of this name, and fails if the fit has one.
BAMBIS_ROWS = "__obs__"
_SAMPLE_DIMS = ("chain", "draw")


class Folds(SamplingWrapper):
    """A fold is the whole model with a mask on its rows, so one program serves every fold.

    `log_likelihood` gives that of every row of the variable `name`, for the draws of a fit.
    """

    def __init__(
        self,
        model: BaseModel,
        fit: xr.DataTree,
        name: str,
        config: SampleConfig,
        log_likelihood: Callable[[xr.DataTree], xr.DataArray],
    ) -> None:
        own, held = fit.copy(), fit.children["log_likelihood"].to_dataset()
        if BAMBIS_ROWS in held.dims:
            own["log_likelihood"] = held.rename({BAMBIS_ROWS: "observation"})
        super().__init__(model, idata_orig=own)
        self._dims = own.children["log_likelihood"].to_dataset()[name].dims[len(_SAMPLE_DIMS) :]
        self._name, self._config, self._log_likelihood = name, config, log_likelihood
        self._rows = held[name].isel(dict.fromkeys(_SAMPLE_DIMS, 0), drop=True)
        term = ModelGraphs(model).terms()[model[name]]
        if not term.ndim or term.ndim != self._rows.ndim or self._rows.size < 2:
            raise ModelError(
                f"The likelihood of '{name}' does not factor over rows, so none can be left out. "
                "Write it as one term for each row, as with a latent process for a marginal one."
            )
        self._kept = pytensor.shared(np.ones(self._rows.shape, bool), shape=self._rows.shape)
        self._refits = Refits(Console() if config.progress else None)

    def sel_observations(self, idx: Any) -> tuple[np.ndarray, np.ndarray]:
        """Give the mask of the rows that stay, and the flat positions of those that are left out.

        `idx` holds positions, or maps each dimension of the rows to a label.
        """
        positions = self._rows.copy(data=np.arange(self._rows.size).reshape(self._rows.shape))
        try:
            if isinstance(idx, Mapping):
                names = dict(zip(positions.dims, self._dims, strict=True))
                idx = positions.rename(names).sel(idx).values
            chosen = positions.values.flat[idx]
        except (IndexError, KeyError, ValueError) as error:
            raise ArgumentError(f"'{self._name}' has no such rows: {error}") from None
        left_out, kept = np.ravel(chosen), np.ones(self._rows.shape, bool)
        kept.flat[left_out] = False
        return kept, left_out

    def sample(self, modified_observed_data: np.ndarray) -> xr.DataTree:
        """Fit the rows that the mask keeps, and warn if that fit has not converged."""
        refuse_other_data(self.model, self.idata_orig)
        left_out, seed = np.flatnonzero(~modified_observed_data), self._config.seed
        assert seed is not None
        # A fold's draws follow from its rows, whatever was fitted before it.
        own = np.random.SeedSequence([*seed.generate_state(4), *left_out.tolist()])
        self._kept.set_value(modified_observed_data)
        graphs = ModelGraphs(self.model).keeping(self.model[self._name], self._kept)
        with self._refits.one_more():
            outcome = local.fit_one(graphs, {}, replace(self._config, seed=own))
        if isinstance(outcome, Exception):
            outcome.add_note(f"This was the fit without {self._listed(left_out)}.")
            raise outcome
        if outcome.troubles:
            warnings.warn(
                f"The fit without {self._listed(left_out)} has {', and '.join(outcome.troubles)}, "
                "so their predictive density may be off. Give sampling_wrapper more `draws`, or a "
                "higher `target_accept`.",
                stacklevel=2,
            )
        return outcome.result

    def get_inference_data(self, fitted_model: xr.DataTree) -> xr.DataTree:
        """Return the fit, which is a `DataTree` already."""
        return fitted_model

    def log_likelihood__i(self, excluded_obs: np.ndarray, idata__i: xr.DataTree) -> xr.DataArray:
        """Give the log likelihood of the rows that were left out, under the fit's dims."""
        values = self._log_likelihood(idata__i).values
        rows = xr.DataArray(values, self._rows.coords, (*_SAMPLE_DIMS, *self._rows.dims))
        places = np.unravel_index(excluded_obs, self._rows.shape)
        along = self._rows.dims[0] if self._rows.ndim == 1 else "left_out"
        pairs = zip(self._rows.dims, places, strict=True)
        return rows.isel({dim: xr.Variable([along], place) for dim, place in pairs})

    def _listed(self, left_out: np.ndarray) -> str:
        shown = ", ".join(map(str, left_out[:MOST_LISTED]))
        more = f" and {len(left_out) - MOST_LISTED} more" if len(left_out) > MOST_LISTED else ""
        return f"row{'s' * (len(left_out) != 1)} {shown}{more} of '{self._name}'"


def refuse_other_data(model: BaseModel, fit: xr.DataTree) -> None:
    """Raise an error if the model's data is no longer that which the fit records."""
    now = {"observed_data": find_observations(model), "constant_data": find_constants(model)}
    changed = [
        name
        for group in now.keys() & fit.children.keys()
        for name in now[group].keys() & fit[group].data_vars.keys()
        if not np.array_equal(
            np.ravel(now[group][name]), np.ravel(fit[group][name]), equal_nan=True
        )
    ]
    if changed:
        raise DataError(
            f"The model's {quoted(sorted(changed))} is not what the fit was made on. Put that data "
            "back with pm.set_data, or fit again."
        )
