"""This is what leapjet relies on in PyTensor beyond its public interface."""

from collections.abc import Callable

from pytensor.graph.basic import Apply, Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.tensor.basic import Alloc
from pytensor.tensor.subtensor import AdvancedIncSubtensor

# Where log(erfc(x)) and its gradient turn to a series: just before erfc underflows in float64.
ERFC_LIMIT = 26.641747557
# The Ops of linear algebra have no common base class, so they are known by their module.
LINALG_PACKAGE = "pytensor.tensor.linalg"
LINALG_INFIX = ".linalg."
RANDOM_VARIABLES_MODULE = "pytensor.tensor.random.basic"
JAX_DISPATCH_MODULE = "pytensor.link.jax.dispatch.basic"
# Rewrites note what they have read from a constant's value in tags whose names begin like this.
FACTS_OF_CONSTANTS = ("is_", "unique_indices", "jointly_unique_indices")
# These attributes of an Op follow from its other ones, or belong to its inner graph.
DERIVED_IN_OPS = frozenset(
    {"nfunc", "ufunc", "gufunc", "ctor", "prepare_node_called", "fgraph", "inputs", "outputs"}
)

# These raise a ValueError if an axis of length 1 would broadcast without being declared so.
check_alloc_broadcast = Alloc._check_runtime_broadcast
check_write_broadcast = AdvancedIncSubtensor._check_runtime_broadcast_of_vector_index

type FoldingTest = Callable[[Op, FunctionGraph, Apply], bool]


def core_node(node: Apply) -> Apply:
    """Make the node that a `Blockwise` node applies to each block of its inputs."""
    return node.op._create_dummy_core_node(node.inputs)


def forget_facts(constant: Constant) -> None:
    """Drop what has been noted of a constant's value, which its owner may have changed in place."""
    vars(constant).pop("_unique_value", None)
    for name in [name for name in vars(constant.tag) if name.startswith(FACTS_OF_CONSTANTS)]:
        delattr(constant.tag, name)


def swap_folding_default(test: FoldingTest) -> FoldingTest:
    """Let `test` decide which nodes are folded into constants, and return the previous test.

    It holds in the whole process, for every Op that has no `do_constant_folding` of its own.
    """
    previous = Op.do_constant_folding
    Op.do_constant_folding = test
    return previous
