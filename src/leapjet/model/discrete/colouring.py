"""Graph colouring: units that share no entry of the density are independent given the rest.

A *unit* is what one move changes: a site, or a group of tied sites.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from leapjet.model.discrete.facts import Unproven
from leapjet.model.discrete.sets import Sets, Tags

LARGEST_TABLE = 2**25

type Folding = tuple[tuple[tuple[int, tuple[int, ...]], ...], ...]
"""These groups of pieces are added up. Each piece has its number, and axes to sum over first."""


class Independence(NamedTuple):
    """This is a colouring of the units, in which those of one colour can move at once."""

    folding: Folding
    """This says how the pieces of the density become one vector of entries."""
    colour: np.ndarray
    """Each unit has a colour. Those of one colour are independent."""
    owner: np.ndarray
    """This gives the unit behind each colour and entry, or else the number of units."""


def independence(sets: Sets, pieces: Sequence[Tags], unit: np.ndarray) -> Independence:
    """Colour the units, or raise `Unproven` if that gains nothing or needs too large a table.

    `pieces` tag the entries of the density. `unit` gives each site's unit, or -1 if it stays.
    """
    units = int(unit.max()) + 1
    folding, tags = _folded(pieces)
    distinct, inverse = np.unique(tags, return_inverse=True)
    membership = scipy.sparse.eye_array(units + 1, units, dtype=bool, format="csr")[unit]
    incidence = sets.members(distinct) @ membership
    colour = _greedy(incidence[np.diff(incidence.indptr) > 1].tocsc())
    colours = colour.max() + 1
    if colours == units or colours * tags.size > LARGEST_TABLE:
        raise Unproven
    owner = np.full((colours, len(distinct)), units, np.int32)
    rows, columns = incidence.nonzero()
    owner[colour[columns], rows] = columns
    return Independence(folding, colour, owner[:, inverse])


def _folded(pieces: Sequence[Tags]) -> tuple[Folding, Tags]:
    """Add up the entries that depend on the same sites, which is cheaper than a scatter."""
    groups: dict[bytes, list[tuple[int, tuple[int, ...]]]] = {}
    for number, tags in enumerate(pieces):
        if tags.any():
            axes = tuple(a for a in range(tags.ndim) if (tags == tags.take([0], a)).all())
            kept = tags[tuple(0 if a in axes else slice(None) for a in range(tags.ndim))]
            groups.setdefault(kept.astype(np.int64).tobytes(), []).append((number, axes))
    if not groups:
        raise Unproven
    return tuple(map(tuple, groups.values())), np.frombuffer(b"".join(groups), np.int64)


def _greedy(conflicts: scipy.sparse.csc_array) -> np.ndarray:
    """Give each column the lowest colour that no earlier one in any of its rows has."""
    rows, starts = conflicts.indices.tolist(), conflicts.indptr.tolist()
    used, colour = [0] * conflicts.shape[0], np.zeros(conflicts.shape[1], np.int32)
    for column in np.flatnonzero(np.diff(starts)):
        own, taken = rows[starts[column] : starts[column + 1]], 0
        for row in own:
            taken |= used[row]
        # The lowest bit that is clear: 0b1011 gives 0b0100.
        free = ~taken & (taken + 1)
        for row in own:
            used[row] |= free
        colour[column] = free.bit_length() - 1
    return colour
