"""Keep in memory the executables that have been compiled from one traced function."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
from jax.stages import Compiled, Lowered

from leapjet.backend.executables import CompilerOptions, executable


class ExecutableKey(NamedTuple):
    """A key holds everything besides the traced function that an executable depends on."""

    purpose: str
    devices: Sequence[jax.Device]
    details: Hashable = ()


class ExecutableCache:
    """The cache compiles each executable once, however many threads ask for it."""

    def __init__(self) -> None:
        self._entries: dict[ExecutableKey, Compiled] = {}
        self._locks: dict[ExecutableKey, threading.Lock] = {}

    def get(
        self,
        key: ExecutableKey,
        lower: Callable[[], Lowered],
        cpu_options: CompilerOptions | None = None,
    ) -> Compiled:
        """Return the executable for `key`, and compile what `lower` gives if there is none yet."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._entries:
                device, *others = key.devices
                self._entries[key] = executable(lower(), device, cpu_options, others)
            return self._entries[key]
