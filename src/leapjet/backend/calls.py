"""What every public call does first and last: it refuses a forked process, and trims an error."""

import os
from collections.abc import Callable
from functools import wraps

from leapjet.backend.upstream import jax as of_jax
from leapjet.errors import ForkError, LeapjetError

# leapjet may itself be imported only after the fork.
_is_forked = of_jax.has_lost_its_threads()


def _after_fork() -> None:
    global _is_forked
    _is_forked = of_jax.has_started()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def public[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Mark a public call: an error of ours leaves it without the frames of the walk and of JAX.

    A process that was forked after JAX had started lacks JAX's threads, and would wait for them
    forever. There the call is refused.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if _is_forked:
            raise ForkError(
                "This process was forked after JAX had started, and JAX cannot run in such a "
                "process. Start it by spawn instead: use multiprocessing.get_context('spawn'), or "
                "pass mp_ctx='spawn' to PyMC. For many fits, use leapjet.sample_many."
            )
        try:
            return function(*args, **kwargs)
        except LeapjetError as error:
            vars(error).pop("__notes__", None)
            raise error.with_traceback(None) from None

    return call
