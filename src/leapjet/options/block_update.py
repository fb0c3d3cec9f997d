"""The options of the block update."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class BlockUpdateOptions:
    """When the block update takes over from NUTS, and how it moves."""

    # A model with fewer unknowns stays with NUTS.
    least_size: int = 50
    # NUTS is slow if its draws take this many gradients, or the second number once it may have
    # settled.
    early_steps: int = 150
    late_steps: int = 12
    # A fused loop saves about this share of the time that `Target.cost` stands for.
    fused_saving: float = 0.75
    # A draw costs this much in the interpreter, and each product of a factorisation this much, in
    # the units of `Target.cost`.
    draw_cost: float = 3e6
    product_cost: int = 3
    # A draw runs the programs of a factorisation about this often, with its Hamiltonian steps.
    evaluations: float = 2.5
    # Before the graph is read, a draw is taken to cost this many gradients without a fused loop.
    least_gradients: int = 6
    # The density of the rows must be the sampler's to within this, and rounding.
    largest_error: float = 1e-4

    # Every so many draws, the hyperparameters also take a local step, which frees a chain in a
    # tail.
    local_every: int = 4
    # Within this many standard deviations, a precision that has no root counts as a divergence.
    near: int = 4


BLOCK_UPDATE = BlockUpdateOptions()


@dataclass(frozen=True)
class BlockLearningOptions:
    """How the block update's proposals are fitted and checked."""

    # A chain that is this many standard deviations from every mode looks for one of its own.
    far: int = 5
    same_mode: float = 1.5
    # The proposals are a mixture, which is fitted to importance draws by expectation maximisation.
    most_components: int = 6
    importance_draws: int = 100
    em_steps: int = 3
    # Each hyperparameter's tails are probed at these distances, in standard deviations.
    probes: tuple[float, ...] = (2.5, 4, 6, 9, 13, 19, 28)
    # A part of the posterior that is this far below its mode, in the log density, counts for
    # nothing.
    negligible: int = 9
    # No other part may be proposed this much too seldom.
    highest_weight: float = math.log(6)
    # The log density may be convex in a row by rounding alone. It may be so by the second number if
    # the row's own term gives it less than the third, since the other terms then hold its tails in.
    rounding: float = 0.002
    largest_convexity: float = 0.15
    largest_leverage: float = 0.6
    # Pilot runs of these lengths set the number of Hamiltonian steps, and then test the whole.
    short_pilot: int = 10
    long_pilot: int = 40
    most_steps: int = 16
    # Each chain must accept this share of its proposals in the long pilot.
    least_acceptance: float = 0.25
    # Hamiltonian steps are halved below the first of these acceptance rates, and fail below the
    # second.
    wanted_refresh: float = 0.75
    least_refresh: float = 0.5

    # The points at which each row's curvature is measured are found in rounds of so many draws.
    anchor_rounds: int = 3
    anchor_draws: int = 16
    # This is the step of finite differences in the hyperparameters.
    difference: float = 1e-3

    # In a fit, a component's earlier form counts as this many draws for each dimension.
    prior_draws: int = 3
    # No component has less weight than this.
    least_share: float = 0.04


BLOCK_LEARNING = BlockLearningOptions()


@dataclass(frozen=True)
class FactorsOptions:
    """The limits of the Cholesky factorisation of the effects' precision."""

    # A row with more entries than this would fill the factor in.
    heavy_row: int = 64
    # So many heavy rows, such as a sum that is held near zero, are an update of low rank.
    most_heavy_rows: int = 8
    # A dense precision has at most so many rows, and any is assembled from so many products.
    largest_dense: int = 2100
    most_pairs: int = 2**23
    # A sparse factorisation is not even tried if that of a band around the matrix takes more
    # products.
    most_work_in_a_band: float = 2e10
    # LAPACK does this many products in the time of one by QDLDL.
    dense_speed: int = 12


FACTORS = FactorsOptions()
