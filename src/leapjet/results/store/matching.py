"""Whether a call is the one that began a store."""

from pathlib import Path
from typing import Any

import pymc as pm
import pytensor
from pymc.model.core import BaseModel

from leapjet.errors import StoreError, quoted
from leapjet.model import identity
from leapjet.target.flat import Layout


def describe(model: BaseModel, layout: Layout, settings: dict[str, Any]) -> dict[str, Any]:
    pairs = zip(layout.names, layout.forms, strict=True)
    return {
        "unknowns": [[name, list(form.shape)] for name, form in pairs],
        "data": identity.data_digests(model),
        "coords": identity.coords_digests(model),
        "structure": identity.structure_digest(model),
        "built_with": [pm.__version__, pytensor.__version__],
        "settings": settings,
    }


def refuse_another(path: Path, then: dict[str, Any], now: dict[str, Any]) -> None:
    if difference := _difference(then, now):
        raise StoreError(
            f"The store '{path}' holds a run with {difference}. Nothing was changed. Repeat the "
            "call that began it, or give store= a new path."
        )


def _changed(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [name for name in then | now if then.get(name) != now.get(name)]


def _difference(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    if then["unknowns"] != now["unknowns"]:
        names = _changed(dict(then["unknowns"]), dict(now["unknowns"]))
        return f"another model: its unknowns differ in {quoted(names) if names else 'their order'}"
    for part in ("data", "coords"):
        if names := _changed(then[part], now[part]):
            return f"other {part}: they differ in {quoted(names)}"
    # Under another version the graphs may differ; the run still compares the log densities.
    if then["built_with"] == now["built_with"] and then["structure"] != now["structure"]:
        return "another model: a distribution, a constant or a Deterministic differs"
    before, after = then["settings"], now["settings"]
    # A call without a seed takes the store's.
    names = [n for n in _changed(before, after) if n != "random_seed" or after[n] is not None]
    facts = [
        f"another {name}"
        if name in ("random_seed", "initvals", "warm_start", "idata_kwargs")
        else f"{name}={before.get(name)!r}, not {after.get(name)!r}"
        for name in names
    ]
    return f"other settings: {'; '.join(facts)}" if facts else None
