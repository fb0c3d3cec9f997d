"""Turn what a user writes for `device=` into JAX devices."""

import os
import sys
from collections.abc import Sequence

import jax

from leapjet.backend.precision import FLOAT64, Precision
from leapjet.errors import ArgumentError

if sys.platform == "darwin":
    # Newer Apple GPUs otherwise round the factors of a product to 10 bits. MLX reads this once.
    os.environ.setdefault("MLX_ENABLE_TF32", "0")

_EXTRAS = {"gpu": "cuda", "cuda": "cuda", "mps": "apple"}

type DeviceLike = str | jax.Device | Sequence[str | jax.Device] | None


def resolve_devices(device: DeviceLike) -> list[jax.Device]:
    """Return the devices that the user means, which must be distinct and of one platform."""
    if not isinstance(device, list | tuple):
        return [resolve_device(device)]
    devices = [*map(resolve_device, device)]
    if len(set(devices)) < len(devices) or len({each.platform for each in devices}) != 1:
        raise ArgumentError(
            f"device={device!r} must list different devices of one kind, as jax.devices() does."
        )
    return devices


def resolve_device(device: DeviceLike) -> jax.Device:
    """Return the device that the user means: JAX's default for None, or the first of a list."""
    if device is None:
        device = jax.config.jax_default_device or jax.local_devices()[0]
    if isinstance(device, list | tuple):
        # Only chains spread over devices; other work takes the first.
        return resolve_devices(device)[0]
    if isinstance(device, jax.Device):
        return device
    if not isinstance(device, str) or not device:
        raise ArgumentError(
            f"device={device!r} is not a device. Use 'cpu', 'gpu', 'mps' or a jax.Device."
        )
    try:
        return jax.local_devices(backend=device)[0]
    except RuntimeError:
        here = " or ".join(map(repr, sorted({"cpu", jax.default_backend()})))
        hint = f" Or install leapjet's '{_EXTRAS[device]}' extra." if device in _EXTRAS else ""
        raise ArgumentError(f"JAX has no device {device!r} here. Use {here}.{hint}") from None


def with_float64(device: jax.Device, precision: Precision) -> tuple[jax.Device, Precision]:
    """Return where work can be done in float64: on the same device, or on a Mac on its CPU."""
    if precision.platform == "mps":
        return jax.devices("cpu")[0], FLOAT64
    return device, Precision("float64", precision.platform)


def usable_cores() -> int:
    """Count the cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
