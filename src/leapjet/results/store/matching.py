"""Check whether a call is the one that began a store."""

import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from pytensor.graph.basic import Variable

from leapjet.config import SampleConfig
from leapjet.errors import StoreError, quoted
from leapjet.inference.warmup.parameters import WarmStart
from leapjet.model import identity
from leapjet.model.code_digests import PythonOps
from leapjet.results.layout import ResultLayout
from leapjet.results.store import files
from leapjet.results.store.folder import Document, Folder

# Another device or version rounds differently, in float32 too. Digests catch smaller changes.
RELATIVE_TOLERANCE = 1e-3
ABSOLUTE_TOLERANCE = 1e-5


class Description:
    """This describes a call to `sample`. A store records its `facts`, to compare on resuming."""

    def __init__(self, layout: ResultLayout, warm_start: WarmStart | None) -> None:
        self._layout, self._warm_start, self._config = layout, warm_start, layout.config
        self._ops = PythonOps(layout.target.graphs.model)
        self.facts = _facts(layout, warm_start, self._ops)

    def refuse_another(self, path: Path, recorded: Document) -> None:
        """Raise an error that names the difference, if a store has recorded another call."""
        now = self.facts
        if not recorded.get("exact_integers"):
            with identity.rounding_integers():
                ops = PythonOps(self._layout.target.graphs.model)
                now = _facts(self._layout, self._warm_start, ops)
        # In some stores, a PyMC `init` that names a diagonal is recorded as metric="diag".
        names_diagonal = "adapt_diag" in self._config.init and self._config.metric == "auto"
        if names_diagonal and recorded["settings"]["metric"] == "diag":
            now = now | {"settings": now["settings"] | {"metric": "diag"}}
        # A store that is older than a setting goes on as its checkpoint says.
        recorded = recorded | {"settings": now["settings"] | recorded["settings"]}
        if difference := _difference(recorded, now):
            raise _refusal(path, difference)

    def forget_working_state(self, recorded: Document) -> None:
        """Drop from the recorded facts what Python Ops change as they run, such as a cache."""
        for name in _changed(self.facts["python_ops"], self._ops.digests()):
            recorded.get("python_ops", {}).pop(name, None)


def _facts(layout: ResultLayout, warm_start: WarmStart | None, ops: PythonOps) -> Document:
    model, coordinates = layout.target.graphs.model, layout.target.coordinates
    pairs = zip(coordinates.names, coordinates.forms, strict=True)
    return {
        "unknowns": [[name, list(form.shape)] for name, form in pairs],
        "data": identity.data_digests(model),
        "coords": identity.coords_digests(model),
        "structure": identity.structure_digest(model),
        "built_with": [pm.__version__, pytensor.__version__],
        "python": sys.implementation.cache_tag,
        "python_ops": ops.digests(),
        "exact_integers": True,
        "settings": _settings(layout, warm_start),
    }


def was_begun_with(path: Path, config: SampleConfig) -> bool:
    """Tell whether a store holds a run with those of these settings that follow from the device."""
    folder = Folder(path)
    folder.read_root()
    with folder.reading():
        return (
            bool(folder.run)
            and _of_device(config).items() <= folder.run["call"]["settings"].items()
        )


def _of_device(config: SampleConfig) -> Document:
    return {
        "chains": config.chains,
        "chain_method": "vectorized" if config.vectorised else "parallel",
        "precision": config.precision.name,
    }


def _settings(layout: ResultLayout, warm_start: WarmStart | None) -> Document:
    """List the arguments on which the draws depend, under the names that they have on disk."""
    config, starts = layout.config, layout.target.graphs.model.rvs_to_initial_values
    return {
        "tune": config.tune,
        **_of_device(config),
        "target_accept": config.target_accept,
        "max_treedepth": config.max_treedepth,
        "metric": config.metric,
        "reparameterize": config.reparameterize,
        "kernel": config.kernel,
        "optimize": config.optimize,
        "discard_tuned_samples": not config.keep_warmup,
        "var_names": list(layout.outputs.forms),
        "jitter": config.jitter,
        "optimized_starts": config.optimizes_starts,
        "random_seed": config.run_seed.generate_state(4).tolist() if config.seeded else None,
        "initvals": _digest(config.initvals),
        "initval": _digest({rv: start for rv, start in starts.items() if start is not None}),
        "warm_start": warm_start and _warm_start_digest(warm_start),
        "idata_kwargs": _digest([config.idata_kwargs.get(key) for key in ("coords", "dims")]),
    }


def _warm_start_digest(start: WarmStart) -> str:
    """Stores hold this digest, so the order of its parts must stay."""
    arrays = start.parameters.arrays()
    names = ("scales", "directions", "variances", "pooled", "step_sizes")
    learnt = [part for site in start.parameters.sites.values() for part in site[1:]]
    return identity.digest(start.positions, *start.discrete, *map(arrays.get, names), *learnt)


def _digest(value: object) -> str:
    """Digest a user's nested dicts and lists of arrays, text and graphs."""
    if isinstance(value, dict):
        named = [(getattr(key, "name", key), _digest(entry)) for key, entry in value.items()]
        return identity.digest(sorted(named))
    if isinstance(value, list | tuple):
        return identity.digest(*map(_digest, value))
    if isinstance(value, Variable):
        return identity.graph_digest([value])
    array = np.asarray(value)
    return identity.digest(array if array.dtype.kind in "biuf" else array.tolist())


def refuse_other_labels(folder: Folder, groups: Mapping[str, xr.Dataset]) -> None:
    """Raise an error if the store has other dims, or other labels of text, than these groups."""
    for group, dataset in groups.items():
        stored = files.plain(files.renamed(dataset, folder.run["names"]))
        for name, variable in stored.variables.items():
            if (document := folder.documents.get(f"{group}/{name}")) is None:
                continue
            dims = tuple(document.get("dimension_names") or ())
            if dims != variable.dims:
                raise _refusal(folder.path, f"other dims: '{name}' has {dims}, not {variable.dims}")
            if variable.dtype.kind not in "biufcMm":
                labels = np.asarray(folder.array(f"{group}/{name}", document))
                if _texts(labels.flat) != _texts(variable.values.flat):
                    raise _refusal(folder.path, f"other coords: they differ in '{name}'")


def refuse_other_values(
    path: Path, last: Mapping[str, np.ndarray], computed: Mapping[str, np.ndarray]
) -> None:
    """Raise an error if the model now gives other values at the store's last draw.

    This finds what no digest can, such as a change to a file that an Op reads. `computed` holds
    several evaluations along its draws, and a variable that varies among them is random.
    """
    for name, values in computed.items():
        if not _close(values[:, :1], values):
            continue
        if not _close(last[name], values[:, :1]):
            raise _refusal(path, f"another model: '{name}' now has another value at the last draw")


def _close(then: np.ndarray, now: np.ndarray) -> bool:
    """Compare to the scale of the largest entry, leaving out those that were not finite."""
    then = then.astype(np.result_type(then, float))
    finite = np.isfinite(then)
    scale = np.abs(then[finite]).max(initial=0)
    close = np.isclose(then, now, 0, ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * scale)
    return bool((close | ~finite).all())


def _texts(labels: Iterable[object]) -> list[str]:
    """Give the labels as text, without the address in memory that a plain object shows."""
    return [re.sub(r" at 0x[0-9a-fA-F]+>", ">", str(label)) for label in labels]


def _refusal(path: Path, difference: str) -> StoreError:
    return StoreError(
        f"The store '{path}' holds a run with {difference}. Nothing was changed. Repeat the "
        "call that began it, or give store= a new path."
    )


def _changed(then: Document, now: Document) -> list[str]:
    return [name for name in then | now if then.get(name) != now.get(name)]


def _changed_in_python(then: Document, now: Document) -> list[str]:
    """Name the parts of Python Ops that differ, if the two sets of digests can be compared."""
    if (then["built_with"], then.get("python")) != (now["built_with"], now["python"]):
        return []
    before, after = then["python_ops"], now["python_ops"]
    return [name for name in before if name in after and before[name] != after[name]]


def _difference(then: Document, now: Document) -> str | None:
    if then["unknowns"] != now["unknowns"]:
        names = _changed(dict(then["unknowns"]), dict(now["unknowns"]))
        return f"another model: its unknowns differ in {quoted(names) if names else 'their order'}"
    for part in ("data", "coords"):
        if names := _changed(then[part], now[part]):
            return f"other {part}: they differ in {quoted(names)}"
    # Under another version the graphs may differ; the run still compares the log densities.
    if then["built_with"] == now["built_with"] and then["structure"] != now["structure"]:
        return "another model: a distribution, a constant or a Deterministic differs"
    if names := _changed_in_python(then, now):
        return (
            f"another model: its Python code, or a value that this code reads, differs in "
            f"{quoted(names)} (an attribute that has no bearing on the results can be left out by "
            "its class's __getstate__)"
        )
    before, after = then["settings"], now["settings"]
    # A call without a seed takes the store's.
    names = [n for n in _changed(before, after) if n != "random_seed" or after[n] is not None]
    facts = [
        f"another {name}"
        if name in ("random_seed", "initvals", "initval", "warm_start", "idata_kwargs")
        else f"{name}={before.get(name)!r}, not {after.get(name)!r}"
        for name in names
    ]
    return f"other settings: {'; '.join(facts)}" if facts else None
