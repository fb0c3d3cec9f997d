"""Spare the work on graphs two costs that fall on every object that it makes."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import pytensor

from leapjet.backend.settings import shared_by_threads

# A graph's objects mostly live until the fit, so Python's search for garbage finds little, and
# each hundredth search may go over the whole process. This still bounds the garbage to some 50 MB.
OBJECTS_BETWEEN_COLLECTIONS = 200_000


@shared_by_threads
@contextmanager
def fewer_overheads() -> Iterator[None]:
    """Collect garbage less often, and keep PyTensor from noting where each variable was made.

    Both settings hold in the whole process. The last of several users to leave puts them back.
    """
    young, *older = gc.get_threshold()
    # A threshold of 0 means that the user has turned the collector off.
    gc.set_threshold(young and max(young, OBJECTS_BETWEEN_COLLECTIONS), *older)
    try:
        with pytensor.config.change_flags(traceback__limit=0):
            yield
    finally:
        gc.set_threshold(young, *older)
