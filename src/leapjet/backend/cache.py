"""Keep in memory the executables that have been compiled, by what they compute."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
from cachetools import LRUCache
from jax.stages import Compiled, Lowered

from leapjet.backend.executables import CompilerOptions, executable

# A fit has about three programs. They take their data as arguments, and so hold none of it.
KEPT_PROGRAMS = 24

_recent: LRUCache[Hashable, Compiled] = LRUCache(KEPT_PROGRAMS)
_recent_lock = threading.Lock()


class ExecutableKey(NamedTuple):
    """A key holds everything besides the traced function that an executable depends on.

    It may outlive the model, so it holds no graph and no data.
    """

    purpose: str
    devices: Sequence[jax.Device]
    details: Hashable = ()


class ExecutableCache:
    """The cache of one trace compiles each executable once, however many threads ask for it.

    The latest executables outlive it, and serve the next trace of the same `content`.
    """

    def __init__(self, content: Hashable) -> None:
        self._content = content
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
                with _recent_lock:
                    known = _recent.get((self._content, key))
                device, *others = key.devices
                compiled = known or executable(lower(), device, cpu_options, others)
                self._entries[key] = compiled
                # A program that calls back would keep the user's functions alive.
                if isinstance(compiled, Compiled):
                    with _recent_lock:
                        _recent[self._content, key] = compiled
            return self._entries[key]
