"""Listen to what JAX compiles."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jax

LOWERING = "/jax/core/compile/jaxpr_to_mlir_module_duration"
COMPILING = "/jax/core/compile/backend_compile_duration"


@contextlib.contextmanager
def durations() -> Iterator[dict[str, list[float]]]:
    """Collect the seconds of each of JAX's events, by its name, while the block runs."""
    seconds = defaultdict[str, list[float]](list)

    def listen(event: str, duration: float, **_: Any) -> None:
        seconds[event].append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seconds
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
