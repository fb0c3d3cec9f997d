"""Turn what a user writes for `device=` into JAX devices."""

import os
import platform
import sys
from collections.abc import Sequence

import jax
import jax.extend.backend
import joblib
import psutil

from leapjet.backend.precision import FLOAT64, Precision
from leapjet.errors import ArgumentError

if sys.platform == "darwin":
    # Newer Apple GPUs otherwise round the factors of a product to 10 bits. MLX reads this once.
    os.environ.setdefault("MLX_ENABLE_TF32", "0")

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
        message = f"JAX has no device {device!r} here. Use {here}. {_way_to(device)}"
        raise ArgumentError(message.strip()) from None


def has_choice() -> bool:
    """Tell whether JAX would take another device than the CPU unasked, and has a CPU too."""
    is_unasked = jax.config.jax_default_device is None and jax.default_backend() != "cpu"
    return is_unasked and "cpu" in jax.extend.backend.backends()


def _way_to(device: str) -> str:
    """Say how a user of this platform gets a GPU."""
    system = platform.system()
    if device not in ("gpu", "cuda", "mps"):
        return ""
    if system == "Darwin":
        if platform.machine() != "arm64":
            return "A Mac's GPU needs Apple silicon, and a Python that is built for arm64."
        return "For a Mac's GPU, install leapjet's 'apple' extra and pass device='mps'."
    kind = "'mps' is the GPU of a Mac. " if device == "mps" else ""
    if system == "Windows":
        return f"{kind}An NVIDIA GPU needs WSL2 on Windows: install leapjet's 'cuda' extra in it."
    return (
        f"{kind}For device='gpu', install leapjet's 'cuda' extra, and check that `nvidia-smi` "
        "lists an NVIDIA GPU and that JAX_PLATFORMS does not leave it out."
    )


def with_float64(device: jax.Device, precision: Precision) -> tuple[jax.Device, Precision]:
    """Return where work can be done in float64: on the same device, or on a Mac on its CPU."""
    if precision.platform == "mps":
        return jax.devices("cpu")[0], FLOAT64
    return device, Precision("float64", precision.platform)


def usable_cores() -> int:
    """Count the cores that this process may use, within its affinity and its container's quota."""
    return joblib.cpu_count()


def spare_cores(threads: int) -> int:
    """Count the cores that so many busy threads leave. A core's second thread gains nothing."""
    return max(min(usable_cores(), psutil.cpu_count(logical=False) or 1) - threads, 0)
