"""Make random numbers as a pure function of a key, a position in the array and a slot.

The generator is Threefry-2x32 with 20 rounds (Salmon et al. 2011), as in `jax.random`. It is
spelled out here because a rejection loop needs the numbers of scattered positions, because XLA
fuses this form with the arithmetic around it, and because some of JAX's generators (`rbg`) read
only the first key of a `vmap` batch.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from leapjet.lowering.random.quantile import normal_quantile

type Shape = tuple[int, ...]
type Words = tuple[Array, Array]

SLOTS_PER_REQUEST = 1 << 16
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def real() -> np.dtype:
    """Return the floating-point type to work in, which follows JAX's 64-bit switch."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def integer() -> np.dtype:
    """Return the integer type to work in, which follows JAX's 64-bit switch."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.int64))


@jax.jit
def threefry(key: Words, position: ArrayLike, slot: ArrayLike) -> Words:
    """Make 64 random bits for each element of the broadcast arguments, which are all `uint32`."""
    schedule = (*key, key[0] ^ key[1] ^ _PARITY)
    x, y = jnp.broadcast_arrays(schedule[0] + position, schedule[1] + slot)
    for block in range(1, 6):
        for distance in _ROTATIONS[(block - 1) % 2]:
            x = lax.add(x, y)
            left = lax.shift_left(y, np.uint32(distance))
            right = lax.shift_right_logical(y, np.uint32(32 - distance))
            y = lax.bitwise_xor(x, lax.bitwise_or(left, right))
        x = x + schedule[block % 3]
        y = y + (schedule[(block + 1) % 3] + np.uint32(block))
    return x, y


def derived_key(key: Array, number: int) -> Array:
    """Make a key that is independent of those for other numbers, and of the key's own `Stream`."""
    words = jax.random.key_data(key)
    if words.shape != (2,):
        return jax.random.fold_in(key, number)
    # No request of a stream has slot 0. JAX's `fold_in` is a loop on a CPU, and slow to compile.
    derived = threefry((words[0], words[1]), np.uint32(number), np.uint32(0))
    return jax.random.wrap_key_data(jnp.stack(derived), impl=jax.random.key_impl(key))


def to_uniform(words: Words) -> Array:
    """Turn 64 bits into a uniform number strictly between 0 and 1, in steps of 2**-64 near 0."""
    high, low = (word.astype(real()) for word in words)
    u = (high + (low + 0.5) * 2.0**-32) * 2.0**-32
    return jnp.minimum(u, 1 - np.finfo(real()).epsneg)


def positions(shape: Shape) -> Array:
    """Number the elements of an array of this shape, in row-major order."""
    return lax.iota(np.uint32, math.prod(shape)).reshape(shape)


class Stream:
    """A stream gives the random numbers of one key. Each request in the trace has its own slots."""

    def __init__(self, key: Words, counted: bool = False) -> None:
        self.key = key
        self.counted = counted
        """If set, loops have a fixed length, for devices that wait for the host at each test."""
        self._requests = 0

    @classmethod
    def from_key(cls, key: Array, counted: bool = False) -> "Stream":
        """Start from a JAX key of any implementation, and so of any number of words."""
        first, *others = jax.random.key_data(key).ravel().astype(np.uint32)
        words = (first, others[0] if others else jnp.zeros_like(first))
        for word in others[1:]:
            words = threefry(words, word, np.uint32(0))
        return cls(words, counted)

    def reserve(self) -> np.uint32:
        """Set aside `SLOTS_PER_REQUEST` unused slots, and return the first."""
        self._requests += 1
        return np.uint32(self._requests * SLOTS_PER_REQUEST)

    def fork(self, step: Array) -> "Stream":
        """Make an independent stream for one step of a loop, whose body is traced only once."""
        return Stream(threefry(self.key, step.astype(np.uint32), self.reserve()), self.counted)

    def words(self, shape: Shape) -> Words:
        """Draw 64 random bits for each element, as two arrays of 32."""
        return threefry(self.key, positions(shape), self.reserve())

    def uniform(self, shape: Shape) -> Array:
        """Draw uniform numbers strictly between 0 and 1."""
        return to_uniform(self.words(shape))

    def exponential(self, shape: Shape) -> Array:
        """Draw exponential numbers of mean 1."""
        return -jnp.log(self.uniform(shape))

    def half_normal(self, shape: Shape) -> Array:
        """Draw the absolute values of standard normal numbers."""
        u = self.uniform(shape)
        return normal_quantile(u, (1 - u) * (1 + u))

    def normal(self, shape: Shape) -> Array:
        """Draw standard normal numbers, by inverting their CDF."""
        u = self.uniform(shape)
        return normal_quantile(2 * u - 1, 4 * u * (1 - u))
