"""XLA compilation, behind a cache on disk that spares a new process the wait."""

import contextlib
import hashlib
import os
import pickle
import platform
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import platformdirs
from jax.experimental import serialize_executable

LARGEST_CACHE_BYTES = 512 * 2**20

CPU_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cpu-parallel-task-assigner",
}


def cache_folder() -> Path | None:
    """`LEAPJET_CACHE` names the folder, or is "off"."""
    chosen = os.environ.get("LEAPJET_CACHE")
    if chosen == "off":
        return None
    return Path(chosen) if chosen else platformdirs.user_cache_path("leapjet")


def lower(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    device: jax.Device,
    platform: str | None = None,
) -> Any:
    """For the device; or, to be read and not run, for a platform that need not be here."""
    forms = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arguments)
    with jax.default_device(device):
        traced = jax.jit(function, keep_unused=True).trace(*forms)
        return traced.lower(lowering_platforms=(platform,) if platform else None)


def executable(
    lowered: Any,
    device: jax.Device,
    cpu_options: dict[str, Any] | None = None,
    others: Sequence[jax.Device] = (),
) -> Any:
    options = CPU_OPTIONS | (cpu_options or {}) if device.platform == "cpu" else {}
    text, folder = lowered.as_text(), cache_folder()
    # A program that calls back holds the address of a Python function in this process.
    if folder is None or "callback" in text:
        return lowered.compile(options)
    # Two programs may read alike and still take other arguments.
    text += repr((lowered.in_tree, lowered.out_tree, jax.tree.leaves(lowered.args_info)))
    # JAX moves large constants out of the text, and serialises them with the executable.
    for constant in lowered._lowering.const_args:
        text += hashlib.sha256(np.asarray(constant).tobytes()).hexdigest()
    path = folder / f"{_key(text, device, others, options)}.xla"
    if (stored := _read(path)) is not None:
        # An entry that this runtime cannot load is replaced, like a damaged one.
        with contextlib.suppress(jax.errors.JaxRuntimeError, pickle.UnpicklingError):
            return serialize_executable.deserialize_and_load(
                stored, lowered.in_tree, lowered.out_tree, device.client, [device, *others]
            )
    compiled = lowered.compile(options)
    # A full or read-only disk, or a plugin that cannot serialise, costs only the next start.
    with contextlib.suppress(OSError, ValueError, jax.errors.JaxRuntimeError):
        _write(path, serialize_executable.serialize(compiled)[0])
        _trim(folder)
    return compiled


def _key(
    text: str, device: jax.Device, others: Sequence[jax.Device], options: dict[str, Any]
) -> str:
    """Everything that the machine code depends on. A home folder may serve unlike processors."""
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    facts = (
        text,
        sorted(options.items()),
        [other.id for other in others],
        os.environ.get("XLA_FLAGS"),
        (jax.__version__, jaxlib.__version__, device.client.platform_version),
        (device.device_kind, device.id, platform.platform(), sorted(features.items())),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return stored[32:] if stored[:32] == _digest(path, stored[32:]) else None


def _write(path: Path, content: bytes) -> None:
    """Under another name first, so that no other process sees half an entry."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".xla", delete=False) as file:
        file.write(_digest(path, content) + content)
    Path(file.name).replace(path)


def _trim(folder: Path) -> None:
    """Remove the entries that have gone unused for longest."""
    entries = [(path.stat(), path) for path in folder.glob("*.xla")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > LARGEST_CACHE_BYTES:
            path.unlink(missing_ok=True)
