"""These rules lower convolutions and Fourier transforms."""

import math
import operator
from functools import reduce

import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
from jax import Array, lax
from pytensor.graph.basic import Apply
from pytensor.tensor.fft import IRFFTOp, RFFTOp
from pytensor.tensor.fourier import Fourier
from pytensor.tensor.signal.conv import Convolve1d, Convolve2d

from leapjet.lowering.registry import rule
from leapjet.numerics.factors import inexact

# A sum of shifted copies fuses into one loop, where XLA's convolution is a slow call when batched.
MOST_SHIFTS = 16
# Beyond this many entries, a matrix of all windows takes more memory than it is worth.
MOST_WINDOW_ENTRIES = 2**18


@rule(Convolve1d, known=[2])
def convolve(node: Apply, x: Array, kernel: Array, full: np.ndarray) -> Array:
    """Convolve two vectors, in the form that is fastest for their lengths."""
    dtype = jnp.result_type(x, kernel)
    x, kernel = (jnp.asarray(a, dtype) for a in sorted((x, kernel), key=len, reverse=True))
    if not (width := len(kernel)):
        raise ValueError("an array to convolve is empty")
    x = jnp.pad(x, width - 1) if full else x
    kernel = kernel[::-1]
    count = len(x) - width + 1
    if width <= MOST_SHIFTS:
        return reduce(operator.add, (kernel[k] * x[k : k + count] for k in range(width)))
    if count <= MOST_SHIFTS:
        return jnp.stack([(kernel * x[k : k + width]).sum() for k in range(count)])
    if count * width <= MOST_WINDOW_ENTRIES:
        positions = lax.iota(np.int32, count)[:, None] + lax.iota(np.int32, width)
        return (jnp.take(x, positions, mode="clip") * kernel).sum(1)
    return jnp.correlate(x, kernel, "valid", precision=lax.Precision.HIGHEST)


@rule(Convolve2d, known=[2])
def convolve_images(node: Apply, x: Array, kernel: Array, full: np.ndarray) -> Array:
    """Convolve two matrices."""
    x, kernel = inexact(x, kernel)
    if full:
        # JAX wants one array to be the larger along both axes.
        x = jnp.pad(x, [(n - 1, n - 1) for n in kernel.shape])
    return jax.scipy.signal.convolve2d(x, kernel, "valid", precision=lax.Precision.HIGHEST)


@rule(RFFTOp, known=[1])
def real_transform(node: Apply, x: Array, lengths: np.ndarray) -> Array:
    """Compute a real array's Fourier transform, with real and imaginary parts on a last axis."""
    spectrum = jnp.fft.rfftn(inexact(x)[0], lengths.tolist(), range(-len(lengths), 0))
    return jnp.stack([spectrum.real, spectrum.imag], axis=-1)


@rule(IRFFTOp, known=[1])
def inverse_real_transform(node: Apply, pairs: Array, lengths: np.ndarray) -> Array:
    """Invert `real_transform`, but like PyTensor do not divide by the number of entries."""
    (pairs,) = inexact(pairs)
    spectrum, shape = lax.complex(pairs[..., 0], pairs[..., 1]), lengths.tolist()
    return jnp.fft.irfftn(spectrum, shape, range(-len(shape), 0)) * math.prod(shape)


@rule(Fourier, known=[1, 2])
def transform(node: Apply, x: Array, length: np.ndarray, axis: np.ndarray) -> Array:
    return jnp.fft.fft(x, length.item(), axis.item())
