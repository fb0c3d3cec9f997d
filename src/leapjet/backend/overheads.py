"""Spare the work on graphs two costs that fall on every object that it makes."""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pytensor

# A graph's objects mostly live until the fit, so Python's search for garbage finds little, and
# each hundredth search may go over the whole process. This still bounds the garbage to some 50 MB.
OBJECTS_BETWEEN_COLLECTIONS = 200_000

_lock = threading.Lock()
_changes = ExitStack()
_users = 0


@contextmanager
def fewer_overheads() -> Iterator[None]:
    """Collect garbage less often, and keep PyTensor from noting where each variable was made.

    Both settings hold in the whole process. The last of several users to leave puts them back.
    """
    global _users
    with _lock:
        if _users == 0:
            _changes.enter_context(pytensor.config.change_flags(traceback__limit=0))
            young, *older = gc.get_threshold()
            _changes.callback(gc.set_threshold, young, *older)
            # A threshold of 0 means that the user has turned the collector off.
            gc.set_threshold(young and max(young, OBJECTS_BETWEEN_COLLECTIONS), *older)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _changes.close()
