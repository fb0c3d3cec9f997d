"""Let Ctrl-C out of a program that calls back to Python, as the `KeyboardInterrupt` that it is.

An exception inside a callback ends the program at once, but JAX logs it as a failure and turns it
into an error of its own.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

from leapjet.backend.settings import shared_by_threads
from leapjet.backend.upstream.jax import CALLBACK_LOGGER, is_interrupt


class Interruptible:
    """This wraps a program, and waits for each call, so that an interrupt shows within the call."""

    def __init__(self, program: Callable[..., Any]) -> None:
        self._program = program

    def __call__(self, *arguments: Any) -> Any:
        try:
            with _interrupts_unlogged():
                return jax.block_until_ready(self._program(*arguments))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if is_interrupt(error):
                raise KeyboardInterrupt from None
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self._program, name)


@shared_by_threads
@contextmanager
def _interrupts_unlogged() -> Iterator[None]:
    def is_failure(record: logging.LogRecord) -> bool:
        return not (record.exc_info and record.exc_info[0] is KeyboardInterrupt)

    logger = logging.getLogger(CALLBACK_LOGGER)
    logger.addFilter(is_failure)
    try:
        yield
    finally:
        logger.removeFilter(is_failure)
