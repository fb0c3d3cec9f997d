"""The E-BFMI: tell when the energy changes too slowly, and which variable it follows."""

import numpy as np

from leapjet.options.diagnostics import CONVERGENCE
from leapjet.results.diagnostics import correlations
from leapjet.results.hyperparameters import FEWEST_SCALED
from leapjet.results.unknowns import Unknowns


def bfmi(energy: np.ndarray) -> np.ndarray:
    """Compute each chain's Bayesian fraction of missing information (Betancourt, 2016)."""
    return np.square(np.diff(energy, axis=1)).mean(axis=1) / energy.var(axis=1)


def explain_energy(unknowns: Unknowns, energy: np.ndarray, reparameterize: bool) -> str:
    """Report a low E-BFMI, with the entry that the energy follows most in the chains concerned."""
    fractions = bfmi(energy)
    low = fractions < CONVERGENCE.least_bfmi

    def score(name: str, block: np.ndarray) -> np.ndarray:
        # The energy is linear in the logarithm of a scale.
        values = np.log(block[:, low]) if unknowns.may_be_scale(name) else block[:, low]
        values = values - values.mean(axis=-1, keepdims=True)
        return np.abs(correlations(values, energy[low] - energy[low].mean(axis=1)[:, None]))[None]

    entries = unknowns.search(unknowns.continuous, score)
    strengths = [score(entry.name, entry.draws[None]).item() for entry in entries]
    cause = (
        "The energy follows no single variable. Tighten the priors that have heavy tails, or take"
    )
    if max(strengths, default=0) > CONVERGENCE.least_energy_correlation:
        entry = entries[np.argmax(strengths)]
        # An offset's prior, for one, is part of the model.
        advice = f"Give '{entry.name}' a more informative prior, or take"
        cause = (
            f"The energy follows {unknowns.label(entry)}, which can therefore move only a little "
            f"in each draw. {advice if unknowns.size(entry.name) < FEWEST_SCALED else 'Take'}"
        )
    learn = "" if reparameterize else " Leaving `reparameterize=True` on may cure this by itself."
    return (
        f"The E-BFMI is under {CONVERGENCE.least_bfmi} in {low.sum()} of {len(low)} chains, and as "
        f"low as {fractions[low].min():.2f}, so the tails may be missed. {cause} more draws.{learn}"
    )
