"""Decide which dtype each value has on the device, whatever the graph declares."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from leapjet.backend.upstream.pytensor import ERFC_LIMIT
from leapjet.errors import ArgumentError, PrecisionError, quoted

NAMES = ("auto", "float64", "float32", "mixed")
# PyTensor's ERFC_LIMIT, moved to just before erfc underflows in float32.
_ERFC_LIMIT_32 = 9.0


class Tolerances(NamedTuple):
    """These are relative errors by which two computations of one log density may differ."""

    programs: float
    """Between two programs, in the density or its largest slope."""
    versions: float
    """Between two versions of PyMC, of which one may round a constant to float32."""


DOUBLE_TOLERANCES, SINGLE_TOLERANCES = Tolerances(1e-7, 1e-6), Tolerances(1e-3, 1e-4)


@dataclass(frozen=True)
class Precision:
    """A precision is a policy for dtypes, with the platform whose limits its programs keep to.

    Under "float64" reals have 64 bits, and under "float32" reals and integers have at most 32.
    "mixed" is "float64" except in operations on many rows, where "rows" gives reals 32 bits.
    """

    name: str
    platform: str = "cpu"

    @property
    def real(self) -> np.dtype:
        """Return the dtype of positions, sums and energies."""
        return self.dtype(float)

    @property
    def is_full(self) -> bool:
        """Tell whether every real is held in float64."""
        return self.name == "float64"

    @property
    def is_single(self) -> bool:
        """Tell whether no number at all has 64 bits, so that large data lose digits."""
        return self.name == "float32"

    @property
    def is_mixed(self) -> bool:
        """Tell whether the work on many rows, and that alone, is done in float32."""
        return self.name == "mixed"

    @property
    def on_cpu(self) -> bool:
        """Tell whether programs are written for a CPU, where loops and branches cost little."""
        return self.platform == "cpu"

    @property
    def compensates(self) -> bool:
        """Tell whether a log density is a compensated sum, with a second term for its rounding."""
        return not self.is_full

    @property
    def allows_shortcuts(self) -> bool:
        """Tell whether padded rows, independence proposals and the block update may be used.

        Their checks compare log densities more closely than float32 can.
        """
        return self.is_full

    @property
    def tolerances(self) -> Tolerances:
        """Give the differences that rounding may explain."""
        return DOUBLE_TOLERANCES if self.is_full else SINGLE_TOLERANCES

    def dtype(self, declared: DTypeLike) -> np.dtype:
        """Return the dtype on the device of a value that the graph declares as `declared`."""
        dtype = widened(declared)
        halved = {"float32": "fciu", "rows": "fc"}.get(self.name, "")
        if dtype.kind in halved and dtype.itemsize >= 8:
            return np.dtype(f"{dtype.kind}{dtype.itemsize // 2}")
        return dtype

    def constant(self, value: Any) -> Any:
        """Return a graph's constant, adjusted if PyTensor chose it for the range of float64."""
        is_limit = isinstance(value, np.ndarray) and value.size == 1 and value == ERFC_LIMIT
        return np.full_like(value, _ERFC_LIMIT_32) if is_limit and not self.is_full else value

    def on_rows(self) -> "Precision":
        """Return the precision in which a mixed program works on each row."""
        return Precision("rows", self.platform)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Set JAX's switches for this precision. They are per thread, so each must enter this."""
        with (
            jax.enable_x64(not self.is_single),
            # Left alone, NVIDIA cards round the factors of a float32 product to 10 bits.
            jax.default_matmul_precision("highest"),
            # Programs that are compiled ahead of time cannot run in any other way.
            jax.disable_jit(False),
            # PyTensor's graphs mix dtypes and ranks, whatever the user forbids in their own code.
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            yield


FLOAT64 = Precision("float64")


def widened(declared: DTypeLike) -> np.dtype:
    """Return the dtype on the host, where all floating-point work is in double precision."""
    dtype = np.dtype(declared)
    return {"f": np.dtype(np.float64), "c": np.dtype(np.complex128)}.get(dtype.kind, dtype)


def narrowed(array: np.ndarray, dtype: np.dtype, names: Collection[str] = ()) -> np.ndarray:
    """Convert a host array to the device's dtype, and raise if an integer would wrap around.

    `names` are the user's variables that the array comes from, for the error message.
    """
    if dtype.kind in "iu" and array.dtype.kind in "iu" and dtype.itemsize < array.dtype.itemsize:
        room, own = np.iinfo(dtype), np.iinfo(array.dtype)
        # PyMC writes a missing bound of a count as the largest integer.
        beyond = ((array < room.min) & (array > own.min)) | ((array > room.max) & (array < own.max))
        if beyond.any():
            raise PrecisionError(
                f"{quoted(sorted(names)) if names else 'An array'} holds {array[beyond].flat[0]}, "
                "but with precision='float32' integers have 32 bits.\nCount in larger units, or "
                "use precision='float64' on a device that has it."
            )
        array = array.clip(room.min, room.max)
    with np.errstate(over="ignore"):
        return np.asarray(array, dtype, order="C")


def resolve_precision(precision: str | Precision, platform: str) -> Precision:
    """Turn what a user writes for `precision=` into a policy that the platform supports."""
    if isinstance(precision, Precision):
        return precision
    if precision not in NAMES:
        raise ArgumentError(
            f"precision={precision!r} is not available. The choices are {quoted(NAMES)}."
        )
    if platform != "mps":
        return Precision("float64" if precision == "auto" else precision, platform)
    if precision not in ("auto", "float32"):
        raise ArgumentError(
            f"precision={precision!r} needs float64, which Apple's GPUs lack. Use "
            "precision='float32' there, or device='cpu'."
        )
    return Precision("float32", platform)
