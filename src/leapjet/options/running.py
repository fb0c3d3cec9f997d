"""The options that say where a fit runs, and in what pieces."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PlacementOptions:
    """The work from which a GPU is taken to be faster than the CPU."""

    # A GPU is faster from this `Target.cost` on, and this much more for each turn of a loop.
    least_cost: int = 1_000_000
    cost_for_a_turn: int = 3_000


PLACEMENT = PlacementOptions()


@dataclass(frozen=True)
class ChunksOptions:
    """The length of one call to the device, and the draws that it may make."""

    # Long enough to hide the cost of a call, short enough for progress and Ctrl-C.
    seconds: float = 0.2
    # On a CPU each call also maps fresh memory for the chain's state, which is some sixty vectors.
    # So a chunk lasts at least this long for each unknown, and has room for several draws however
    # large.
    seconds_per_unknown: float = 5e-6
    record_entries: int = 2**17
    least_recorded_draws: int = 8
    most_recorded_draws: int = 1000


CHUNKS = ChunksOptions()
