"""Let threads of XLA's pool compute parts of a loop, as far as a fit has cores to spare.

Threads of our own would compete with that pool, whose idle threads spin between a step's kernels.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from leapjet.backend.upstream import xla_ffi
from leapjet.lowering.fused import linking

RECRUIT = "leapjet_recruit"
"""This takes XLA's call frame, a function that computes a part or gives 0, and how many to ask."""

_TEXT = f"""
@spare = global i32 0, align 64
@busy = internal global i32 0
define internal void @assist(ptr %any_part) nounwind {{
start:
  br label %work
work:
  %found = call i32 %any_part()
  %is_idle = icmp eq i32 %found, 0
  br i1 %is_idle, label %done, label %work
done:
  atomicrmw sub ptr @busy, i32 1 monotonic
  ret void
}}
define void @{RECRUIT}(ptr %frame, ptr %any_part, i32 %most) nounwind {{
start:
  %spare = load atomic i32, ptr @spare monotonic, align 4
  br label %look
look:
  %tries = phi i32 [0, %start], [%next_try, %take], [%next_try, %send]
  %next_try = add i32 %tries, 1
  %busy = load atomic i32, ptr @busy monotonic, align 4
  %has_room = icmp slt i32 %busy, %spare
  %is_wanted = icmp slt i32 %tries, %most
  %goes_on = and i1 %has_room, %is_wanted
  br i1 %goes_on, label %take, label %done
take:
  %busier = add i32 %busy, 1
  %outcome = cmpxchg ptr @busy, i32 %busy, i32 %busier monotonic monotonic
  %has_taken = extractvalue {{i32, i1}} %outcome, 1
  br i1 %has_taken, label %send, label %look
send:
  ; If XLA has no pool, the task never ends, and so few more are tried.
  call void @schedule(ptr %frame, ptr @assist, ptr %any_part)
  br label %look
done:
  ret void
}}
"""

_lock, _offers = threading.Lock(), list[int]()


@functools.cache
def library() -> Any:
    """Compile the function that recruits helpers, which all loops share."""
    return linking.linked(_TEXT + xla_ffi.scheduler("schedule"), [RECRUIT, "spare"], {})


@contextmanager
def helping(count: int) -> Iterator[None]:
    """Offer loops so many helpers. Fits that run at once each count the same cores, so get none."""
    spare = ctypes.c_int32.from_address(library()["spare"])

    def change(edit: Callable[[int], None]) -> None:
        with _lock:
            edit(count)
            spare.value = _offers[0] if len(_offers) == 1 else 0

    change(_offers.append)
    try:
        yield
    finally:
        change(_offers.remove)
