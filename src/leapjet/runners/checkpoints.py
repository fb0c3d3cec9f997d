"""A run's state between two draws as named arrays. Stores hold these names, so they stay."""

from collections.abc import Sequence

import jax
import numpy as np

from leapjet.inference.chain import Chain, Latent, Record, new_chain
from leapjet.inference.step_size import StepSize
from leapjet.inference.warmup import LP, Estimate
from leapjet.runners.interface import State, Tuned


def of_chains(chains: Sequence[Chain]) -> State:
    """For chains at rest. The gradient is left out: a restored chain evaluates it again."""
    parts = [
        {
            "key": chain.key,
            "draws": chain.draws,
            "position": chain.tree.sample.position,
            "lp": chain.tree.sample.logp,
            "step_size": chain.step_size.value,
            "crossings": chain.step_size.crossings,
            "was_high": chain.step_size.was_high,
            "updated": True,
            **{f"discrete_{i}": value for i, value in enumerate(chain.latent.values)},
            **{f"discrete_tuning_{i}": value for i, value in enumerate(chain.latent.tuning)},
        }
        for chain in chains
    ]
    return jax.tree.map(lambda *each: np.stack(each), *jax.device_get(parts))


def after_draw(state: State, record: Record, draws: int) -> State:
    """`state` moved on to the record's last draw. Once warm-up is over, nothing else changes.

    A draw is recorded before the update of the discrete unknowns that follows it.
    """
    return state | {
        "draws": np.full_like(state["draws"], draws),
        "position": record.position[:, -1].copy(),
        "lp": record.statistics[:, -1, LP].copy(),
        "updated": np.full_like(state["updated"], not record.latent),
        **{f"discrete_{i}": values[:, -1].copy() for i, values in enumerate(record.latent)},
    }


def _numbered(state: State, prefix: str) -> tuple[np.ndarray, ...]:
    return tuple(state[name] for i in range(len(state)) if (name := f"{prefix}_{i}") in state)


def restored(state: State, number: int, largest_depth: int) -> Chain:
    own = {name: values[number, ...] for name, values in state.items() if "/" not in name}
    latent = Latent(_numbered(own, "discrete"), _numbered(own, "discrete_tuning"))
    chain = new_chain(own["key"], own["position"], latent, 1.0, largest_depth)
    step = StepSize(own["step_size"], own["crossings"], own["was_high"])
    return chain._replace(draws=own["draws"], step_size=step)


def of_warmup(parts: State) -> State:
    return {f"warmup/{name}": values for name, values in parts.items()}


def warmup_part(state: State) -> State:
    return {name.removeprefix("warmup/"): values for name, values in state.items() if "/" in name}


def tuned(state: State) -> Tuned:
    estimate = Estimate.from_arrays(warmup_part(state))
    return Tuned(state["position"], _numbered(state, "discrete"), estimate)
