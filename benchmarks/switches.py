"""How to turn each mechanism off, and the models on which it should matter most."""

from collections.abc import Callable
from typing import Any, NamedTuple

from leapjet.model import pipeline
from leapjet.model.reparameterization import choice
from leapjet.options.fused_loop import FUSED_LOOP, SHARING
from leapjet.options.reparameterization import REPARAMETERIZATION
from leapjet.options.warmup import MASS_MATRIX, REFINEMENT, SCHEDULE, SHORTENING

type Off = Callable[[], dict[str, Any] | None]
"""This changes leapjet for the rest of the process, or gives arguments for `sample`."""

NEVER = 2**60
MCYCLE, DIAMONDS = "mcycle_gp-accel_gp", "diamonds-diamonds"


class Switch(NamedTuple):
    """A switch turns one mechanism off."""

    off: Off
    models: tuple[str, ...]
    arguments: str = "{}"
    """Both fits are given these arguments of `sample`, which are written as JSON."""


def _arguments(**arguments: Any) -> Off:
    return lambda: arguments


def _set(options: object, **fields: Any) -> Off:
    assert fields.keys() <= vars(options).keys()
    return lambda: vars(options).update(fields)


def _without_pass(name: str) -> Off:
    assert any(each.name == name for each in pipeline.LATER)
    return _set(pipeline, LATER=tuple(each for each in pipeline.LATER if each.name != name))


SWITCHES = {
    "Reparameterization": Switch(_arguments(reparameterize=False), ("nested",)),
    "Its maps of blocks": Switch(
        _set(REPARAMETERIZATION, largest_block=0), ("horseshoe", "smooth_curve")
    ),
    "Its maps of intercepts": Switch(_set(REPARAMETERIZATION, most_intercepts=0), ("few_groups",)),
    "Its sites that follow an intercept": Switch(
        _set(REPARAMETERIZATION, most_companion_entries=0), (MCYCLE,)
    ),
    "Its sites that follow a slope": Switch(
        _set(REPARAMETERIZATION, most_siblings=0), ("varying_slopes",)
    ),
    "Its hierarchical centring": Switch(
        _set(choice, with_nesting=lambda graphs, data, effect, *_: effect), ("course_ratings",)
    ),
    "Low-rank mass matrix": Switch(_arguments(metric="diag"), (DIAMONDS,)),
    "Its second diagonal, beside a ridge": Switch(
        _set(MASS_MATRIX, long_ridge=NEVER), ("fixed_effects",)
    ),
    "Caution on a rough posterior": Switch(_set(SCHEDULE, rough_share=NEVER), ("curved_ridge",)),
    "Refined steps": Switch(_set(REFINEMENT, halvings=0), (MCYCLE, "saturation")),
    "Their draws with half the step": Switch(
        _set(REFINEMENT, frequent_share=NEVER), (MCYCLE, "saturation")
    ),
    "Shortened trajectories": Switch(
        _set(SHORTENING, least_depth=NEVER), ("conversions",), '{"kernel": "nuts"}'
    ),
    "Independence proposals": Switch(_arguments(kernel="nuts"), ("conversions", "lifetimes")),
    "Block update": Switch(_arguments(kernel="nuts"), ("disease_map",)),
    "Fused loop": Switch(_set(FUSED_LOOP, least_cost=NEVER), ("campaigns",)),
    "Its reuse of work on sorted rows": Switch(_set(FUSED_LOOP, least_reused=NEVER), ("sales",)),
    "Its totals for each lane": Switch(_set(FUSED_LOOP, largest_copied=0), ("few_regions",)),
    "Its pass shared by chains": Switch(
        _set(SHARING, least_shared_bytes=NEVER),
        ("logistic_large",),
        '{"kernel": "nuts", "draws": 250}',
    ),
    "Shared work of branches": Switch(_without_pass("shared_branches"), ("item_response", "exams")),
    "Gradient in a covariance": Switch(_without_pass("covariance_gradient"), ("surface",)),
    "Sufficient statistics": Switch(_without_pass("sufficient_statistics"), ("hierarchical",)),
}
