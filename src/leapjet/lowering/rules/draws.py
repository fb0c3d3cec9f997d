"""These rules draw random variables. An RNG is a JAX key on the device, and NumPy's on the host."""

from typing import Any

import jax
import numpy as np
from numpy.random.bit_generator import ISeedSequence
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.random.op import DefaultGeneratorMakerOp, RandomVariable
from pytensor.tensor.random.type import RandomType

from leapjet.errors import ModelError, UnsupportedError
from leapjet.lowering import callbacks, random
from leapjet.lowering.random.stream import derived_key
from leapjet.lowering.registry import raw_rule, traced_rule
from leapjet.lowering.values import NeedsValue, Value, is_traced
from leapjet.lowering.walk import Walk


class _NoSeed(ISeedSequence):
    """This starts a generator whose state is about to be set, without the work of a real seed."""

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.ones(n_words, dtype)


class Substream(Op):
    """This Op gives one consumer its own RNG, marked with the user's variable that it draws for.

    Different numbers give independent RNGs. Number 0 only marks an RNG that nothing else uses.
    """

    __props__ = ("owner", "number")

    def __init__(self, owner: str, number: int) -> None:
        self.owner, self.number = owner, number

    def make_node(self, rng: Variable) -> Apply:
        """Make a node from one RNG to another."""
        return Apply(self, [rng], [rng.type()])

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        """Refuse folding, since a constant RNG would repeat its numbers."""
        return False

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        """Seed a new NumPy generator from the given one and the Op's number."""
        outputs[0][0] = np.random.default_rng([self.number, *key_data(inputs[0])])


class DrawCheck(CheckAndRaise):
    """This check's message says what a draw needs. A forward call adds the variable's name."""


@traced_rule(Substream)
def substream(walk: Walk, node: Apply, rng: Value) -> Value:
    return _once(walk, derived_key(rng, node.op.number)) if node.op.number else rng


def _once(walk: Walk, value: jax.Array) -> jax.Array:
    """Put a barrier after the value, or on a CPU XLA would compute it anew in each consumer."""
    return jax.lax.optimization_barrier(value) if walk.platform == "cpu" else value


def _label(node: Apply) -> str:
    source = node
    while source and not isinstance(source.op, Substream):
        source = next((v.owner for v in source.inputs if isinstance(v.type, RandomType)), None)
    name = source.op.owner if source else node.outputs[1].name
    return f"'{name}'" if name else f"a {node.op.name} variable"


@raw_rule(DefaultGeneratorMakerOp)
def new_generator(walk: Walk, node: Apply, seed: Value) -> Value:
    """Make an RNG from a seed: a JAX key if the seed is traced, and otherwise a NumPy generator."""
    if is_traced(seed):
        return jax.random.key(walk.array(seed))
    return np.random.default_rng(walk.known(seed))


@traced_rule(RandomVariable)
def draw(walk: Walk, node: Apply, rng: Value, size: Value, *params: Value) -> list[Value]:
    """Give the following RNG and a draw, and record a fault if the parameters are invalid."""
    op = node.op
    if not is_traced(rng):
        rng = jax.random.wrap_key_data(walk.array(walk.derive(key_data, rng)))
    shape = None if size is None else tuple(walk.known(size).tolist())
    following = derived_key(rng, 0)
    dtype = walk.precision.dtype(node.outputs[1].type.dtype)
    if isinstance(op, random.IMPROPER):
        raise UnsupportedError(
            f"Cannot draw {_label(node)}: its {op.name} prior is improper, so it has no draws.\n"
            "Give it a proper prior, or draw only what does not depend on it, with var_names."
        )
    if not random.has_sampler(op):
        return [following, _draw_in_python(walk, node, rng, shape, params, dtype)]
    arrays = [walk.array(param) for param in params]
    try:
        result = random.draw(op, rng, shape, arrays, dtype, walk.platform == "mps")
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError):
        # A parameter sets the shape. Those that do are integers.
        arrays = [
            walk.known(param) if array.dtype.kind in "iu" and not is_traced(param) else array
            for param, array in zip(params, arrays, strict=True)
        ]
        try:
            result = random.draw(op, rng, shape, arrays, dtype, walk.platform == "mps")
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError):
            raise NeedsValue from None
    message = f"Cannot draw {_label(node)}: {random.requirement(op)}. Constrain the parameter."
    walk.require(~random.invalid(op, arrays), ModelError(message))
    return [following, _once(walk, result)]


def key_data(generator: np.random.Generator) -> np.ndarray:
    """Derive the two words of a JAX key from the generator's state, which stays as it is."""
    twin = type(generator.bit_generator)(_NoSeed())  # type: ignore[arg-type]
    twin.state = generator.bit_generator.state
    draw = np.random.Generator(twin).integers
    # Every call of a function comes here, and NumPy takes longer over one array than two numbers.
    return np.array([draw(2**32, dtype=np.uint32), draw(2**32, dtype=np.uint32)])


def _draw_in_python(
    walk: Walk,
    node: Apply,
    key: jax.Array,
    shape: tuple[int, ...] | None,
    params: tuple[Value, ...],
    dtype: np.dtype,
) -> jax.Array:
    def sample(words: np.ndarray, *values: np.ndarray) -> list[Any]:
        return [node.op.rng_fn(np.random.default_rng(words), *values, shape)]

    size = None if shape is None else np.array(shape, np.int64)
    try:
        lengths = callbacks.inferred_shapes(walk, node, [key, size, *params])[-1]
    except NotImplementedError as error:
        raise UnsupportedError(f"Cannot draw {_label(node)}: {error}") from None
    values = [jax.random.key_data(key), *params]
    forms = [jax.ShapeDtypeStruct(lengths, dtype)]
    label = f"The sampler of {_label(node)}"
    return callbacks.through_python(walk, label, sample, values, forms)[0]
