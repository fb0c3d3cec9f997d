"""Hold a setting of the whole process for as long as any thread needs it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any


def shared_by_threads(
    setting: Callable[[], AbstractContextManager[None]],
) -> Callable[[], Any]:
    """Make the first of several users enter `setting`, and the last one leave it."""
    lock, held, users = threading.Lock(), ExitStack(), 0

    @contextmanager
    @wraps(setting)
    def shared() -> Iterator[None]:
        nonlocal users
        with lock:
            if users == 0:
                held.enter_context(setting())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if users == 0:
                    held.close()

    return shared
