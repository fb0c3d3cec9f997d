"""This is what leapjet relies on in PyTensor beyond its public interface."""

from typing import Any

from pytensor.graph.basic import Apply, Constant
from pytensor.tensor.basic import Alloc
from pytensor.tensor.subtensor import AdvancedIncSubtensor

# Where log(erfc(x)) and its gradient turn to a series: just before erfc underflows in float64.
ERFC_LIMIT = 26.641747557
# The Ops of linear algebra have no common base class, so they are known by their module.
LINALG_PACKAGE = "pytensor.tensor.linalg"
LINALG_INFIX = ".linalg."
JAX_DISPATCH_MODULE = "pytensor.link.jax.dispatch.basic"
# Rewrites note what they have read from a constant's value in tags whose names begin like this.
FACTS_OF_CONSTANTS = ("is_", "unique_indices", "jointly_unique_indices")
# These attributes of an Op follow from its other ones, or belong to its inner graph.
DERIVED_IN_OPS = frozenset(
    {"nfunc", "ufunc", "gufunc", "ctor", "prepare_node_called", "fgraph", "inputs", "outputs"}
    # PyTensor 3.3 keeps a function here, whose choice shows in the types of a node's outputs.
    | {"output_types_preference"}
)


def check_alloc_broadcast(*arguments: Any) -> None:
    """Raise a `ValueError` if an `Alloc` would broadcast an axis that is not declared to."""
    Alloc._check_runtime_broadcast(*arguments)


def check_write_broadcast(*arguments: Any) -> None:
    """Do the same for the values that are written at a vector of indices."""
    AdvancedIncSubtensor._check_runtime_broadcast_of_vector_index(*arguments)


def core_node(node: Apply) -> Apply:
    """Make the node that a `Blockwise` node applies to each block of its inputs."""
    return node.op._create_dummy_core_node(node.inputs)


def forget_facts(constant: Constant) -> None:
    """Drop what has been noted of a constant's value, which its owner may have changed in place."""
    vars(constant).pop("_unique_value", None)
    for name in [name for name in vars(constant.tag) if name.startswith(FACTS_OF_CONSTANTS)]:
        delattr(constant.tag, name)
