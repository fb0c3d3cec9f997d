"""The options of the fused loop over rows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FusedLoopOptions:
    """When rows are computed in a loop, and the loop's shape."""

    # A density of a lower `Target.cost` cannot pay for a loop, and no time goes into planning one.
    least_cost: float = 100_000
    # Loops compute in float64. So they serve less precision only for data that outgrows every
    # cache, and otherwise a CPU goes on rounding as other devices would.
    least_bytes_in_single: int = 32 * 2**20

    fewest_rows: int = 128
    # So many shapes, those with the most work, are tried as that of the rows.
    shapes_tried: int = 4
    # A block has this many vectors, so that the processor always has one to work on.
    vectors: int = 3

    # A block of wider rows outgrows the first cache, and then XLA's own products are faster.
    most_columns: int = 256

    # To index within a row is to compare with every entry of it.
    most_comparisons: int = 1024

    # Beyond this, a loop would take LLVM many seconds.
    most_nodes: int = 12_000
    # A long sum is taken as this many, whose additions do not wait for one another.
    strands: int = 4

    # In a total this small, neighbouring rows often add to one entry, and each would wait for the
    # last. So every lane has a copy of it.
    largest_copied: int = 512

    # Less work than this is done again sooner than it is kept.
    least_reused: int = 48
    # Sorting pays if at most this share of the blocks then meets a new value.
    largest_share_new: float = 0.25


FUSED_LOOP = FusedLoopOptions()


@dataclass(frozen=True)
class SharingOptions:
    """How threads share a loop's pass over the data."""

    # All positions go over this much data before any goes on, so the cache serves them.
    chunk_bytes: int = 2**16
    # Less data stays in the cache that the cores have in common.
    least_shared_bytes: float = 24 * 2**20
    most_parts: int = 32
    # A part's work must outweigh handing it over, and clearing and adding up each of its totals.
    least_nanoseconds: float = 10_000.0
    nanoseconds_for_a_total: float = 12.0
    # Further calls wait for one of these to end.
    most_requests: int = 256


SHARING = SharingOptions()
