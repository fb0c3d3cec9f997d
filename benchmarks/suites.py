"""The suites of models, and how each is put beside its peers."""

import runpy
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import pymc as pm

from benchmarks import large_models, models, ode_models, posteriordb, switch_models
from benchmarks.measure import ROOT
from tests.models import hard

CALLS = ("cold", "warm")


class Suite(NamedTuple):
    """A suite has models by name, and the calls that each sampler makes on them."""

    cases: Mapping[str, Callable[[], pm.Model]]
    calls: tuple[str, ...] = CALLS[:1]
    peers: tuple[str, ...] = ("nutpie", "nutpie_low_rank", "numpyro")
    limit: float = 150
    """A call is stopped after so many seconds."""


@cache
def suites() -> dict[str, Suite]:
    """List the suites. The models that lie beside the checkout may be missing."""
    structured = ROOT.parent / "shared" / "models" / "structured.py"
    return {
        "speed": Suite(models.CASES, CALLS),
        "posteriordb": Suite(posteriordb.cases(), CALLS),
        "large": Suite(large_models.CASES, limit=300),
        "hard": Suite(hard.CASES),
        "structured": Suite(
            runpy.run_path(str(structured))["CASES"] if structured.exists() else {}, limit=300
        ),
        "ode": Suite(ode_models.ODE, peers=("pymc",)),
        "discrete": Suite(models.DISCRETE, peers=("pymc",)),
    }


def cases() -> dict[str, Callable[[], pm.Model]]:
    """List the models of all suites, and those that serve only to measure a mechanism."""
    return switch_models.CASES | {n: b for each in suites().values() for n, b in each.cases.items()}


def build(name: str) -> pm.Model:
    """Build the model of this name."""
    return cases()[name]()


def is_long(name: str) -> bool:
    """Tell whether a peer's whole fit of a model takes so long that a short run stands for it."""
    return name in ("logistic_large", *suites()["large"].cases, *suites()["structured"].cases)
