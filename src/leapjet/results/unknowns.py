"""The draws of a fit's free variables, read in parts, and what the model says of each variable."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xarray as xr
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform
from pytensor.graph.traversal import ancestors
from pytensor.tensor import as_tensor_variable, get_underlying_scalar_constant_value
from pytensor.tensor.exceptions import NotScalarConstantError

from leapjet.model.graphs import ModelGraphs

KEPT = 12
"""How many entries a search keeps for each of its scores."""
# A store is read in parts of the first size, and each part is scored in parts that fit a cache.
READ_ENTRIES = 2**24
BLOCK_ENTRIES = 2**17


class Entry(NamedTuple):
    """One number of a variable, at a position in the flattened variable, as (chain, draw)."""

    name: str
    position: int
    draws: np.ndarray


class Unknowns:
    """The free variables that a result holds, which `var_names` may have thinned out."""

    def __init__(self, fit: xr.DataTree, graphs: ModelGraphs) -> None:
        self.model = graphs.model
        self._graphs, self._posterior = graphs, fit["posterior"].variables
        held = {rv.name: self._posterior.get(rv.name) for rv in self.model.free_RVs}
        self.variables = {name: v for name, v in held.items() if v is not None and v.size}

    @cached_property
    def continuous(self) -> list[str]:
        """The names of the variables that are not discrete."""
        discrete = {self.model.values_to_rvs[value].name for value in self._graphs.discrete}
        return [name for name in self.variables if name not in discrete]

    @cached_property
    def parents(self) -> dict[str, set[str]]:
        """For each free variable, the names of the free variables that its prior is made of."""
        free = set(self.model.free_RVs)
        return {
            rv.name: {v.name for v in ancestors(rv.owner.inputs, blockers=free) if v in free}
            for rv in free
        }

    def children(self, name: str) -> list[str]:
        """Name the free variables whose priors depend on this one."""
        return [rv.name for rv in self.model.free_RVs if name in self.parents[rv.name]]

    def size(self, name: str) -> int:
        """Count a variable's entries."""
        return math.prod(self.variables[name].shape[2:])

    def bounds(self, name: str) -> tuple[float, float]:
        """Return the limits that a variable's transform sets. One that is not a constant is NaN."""
        rv = self.model[name]
        match transform := self.model.rvs_to_transforms.get(rv):
            case None:
                return -np.inf, np.inf
            case LogTransform():
                return 0, np.inf
            case LogOddsTransform():
                return 0, 1
            case IntervalTransform():
                lower, upper = transform.args_fn(*rv.owner.inputs)
                return _constant(lower, -np.inf), _constant(upper, np.inf)
        return np.nan, np.nan

    def may_be_scale(self, name: str) -> bool:
        """Tell whether a variable is positive without being a probability."""
        lower, upper = self.bounds(name)
        return lower == 0 and upper != 1

    def label(self, entry: Entry) -> str:
        """Write an entry as `'theta[Choate]'`, with the labels of its coords if it has any."""
        variable = self.variables[entry.name]
        index = np.unravel_index(entry.position, variable.shape[2:])
        labels = [
            str(self._posterior[dim].values[i] if dim in self._posterior else i)
            for dim, i in zip(variable.dims[2:], index, strict=True)
        ]
        return f"'{entry.name}[{', '.join(labels)}]'" if labels else f"'{entry.name}'"

    def entry(self, name: str, position: int) -> Entry:
        """Read the draws of one entry."""
        variable = self.variables[name]
        index = np.unravel_index(position, variable.shape[2:])
        return Entry(name, position, variable[:, :, *index].values.astype(float))

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        """Yield a variable's draws in parts, as (entry, chain, draw)."""
        variable = self.variables[name]
        chains, draws, *rest = variable.shape
        step = max(READ_ENTRIES // (chains * draws * math.prod(rest[1:])), 1)
        width = max(BLOCK_ENTRIES // (chains * draws), 1)
        for start in range(0, rest[0] if rest else 1, step):
            part = (variable[:, :, start : start + step] if rest else variable).values
            entries = np.moveaxis(part.reshape(chains, draws, -1), -1, 0)
            yield from (entries[i : i + width] for i in range(0, len(entries), width))

    def search(
        self, names: Iterable[str], score: Callable[[str, np.ndarray], np.ndarray]
    ) -> list[Entry]:
        """Return the entries that score highest, or all of them if they are few.

        `score` takes a variable's name and a block of its draws, and returns (score, entry).
        """
        names = list(names)
        few = sum(map(self.size, names)) <= 4 * KEPT
        entries, scores = list[Entry](), list[np.ndarray]()
        for name in names:
            start = 0
            for block in self.blocks(name):
                entries += [Entry(name, i, draws) for i, draws in enumerate(block, start)]
                start += len(block)
                if not few:
                    table = np.hstack([*scores, score(name, block)])
                    kept = np.unique(np.argsort(-table, axis=1)[:, :KEPT])
                    # A copy, so that the part of a store that it came from can be freed.
                    entries, scores = [_copied(entries[i]) for i in kept], [table[:, kept]]
        return [_copied(entry) for entry in entries]


def _copied(entry: Entry) -> Entry:
    return entry._replace(draws=np.require(entry.draws, float, ["C", "OWNDATA"]))


def _constant(bound: object, absent: float) -> float:
    if bound is None:
        return absent
    try:
        return float(get_underlying_scalar_constant_value(as_tensor_variable(bound)))
    except NotScalarConstantError:
        return np.nan
