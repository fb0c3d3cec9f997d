"""Write a loop's pass over the data, which is cut into parts that several threads may compute.

Every call posts a request, and takes its parts one by one, in a circle. The `helpers` on spare
cores take parts too. Once the data outgrows the caches, chains that each stream it wait for memory.
A thread then computes its part for all the requests that lack it, so that the rows are read once.

Every part has its own totals, which are added up in order afterwards. So no result depends on which
thread computed what, or on how many there are.
"""

import os

from leapjet.lowering.fused import helpers
from leapjet.lowering.fused.packing import Layout
from leapjet.options.fused_loop import SHARING

_YIELD = "SwitchToThread" if os.name == "nt" else "sched_yield"
_START = """
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare i64 @llvm.umin.i64(i64, i64)
define internal void @loop(ptr %frame, ptr %data, i64 %blocks, ptr %inputs, i64 %positions,
ptr %outputs) nounwind {{
start:
  %bytes = mul i64 %positions, {size}
  call void @llvm.memset.p0.i64(ptr %outputs, i8 0, i64 %bytes, i1 false)
  %is_empty = icmp eq i64 %positions, 0"""
# A request fills a cache line. `wanted` has a bit for each part that no thread has taken, and
# `left` counts the parts that are not complete.
_FIELDS = ("is_taken", "wanted", "left", "data", "inputs", "positions", "outputs", "unused")
_REQUEST = f"[{len(_FIELDS)} x i64]"


def count_parts(nanoseconds: float, n_outputs: int) -> int:
    """Count the parts of a pass that is estimated to take so long. It is a power of two."""
    most = int(
        nanoseconds / (SHARING.least_nanoseconds + SHARING.nanoseconds_for_a_total * n_outputs)
    )
    return min(1 << max(most.bit_length() - 1, 0), SHARING.most_parts)


def pass_text(layout: Layout, n_outputs: int, parts: int) -> str:
    """Write `@loop(frame, data, blocks, inputs, positions, outputs)` around `assembly`'s `@rows`.

    For each position, the outputs are `n_outputs` totals for each part.
    """
    chunk = max(16, SHARING.chunk_bytes // max(1, layout.block_bytes))
    start = _START.format(size=8 * n_outputs * parts)
    if parts == 1:
        return start + _whole(chunk)
    is_shared = layout.blocks * layout.block_bytes >= SHARING.least_shared_bytes
    next_part = _next_part(parts, chunk, layout.blocks, n_outputs)
    return start + _in_parts(parts) + _any_part() + next_part + _claim(is_shared)


def _whole(chunk: int) -> str:
    return f"""
  br i1 %is_empty, label %done, label %chunk
chunk:
  %first = phi i64 [0, %start], [%end, %chunk]
  %further = add i64 %first, {chunk}
  %end = call i64 @llvm.umin.i64(i64 %further, i64 %blocks)
  call void @rows(ptr %data, i64 %first, i64 %end, ptr %inputs, i64 %positions, ptr %outputs)
  %has_chunks = icmp ult i64 %end, %blocks
  br i1 %has_chunks, label %chunk, label %done
done:
  ret void
}}
"""


def _fields(request: str, *names: str) -> str:
    """Name the address of each of these fields `%request.name`."""
    return "\n  ".join(
        f"%{request}.{name} = getelementptr i64, ptr %{request}, i64 {_FIELDS.index(name)}"
        for name in names
    )


def _in_parts(parts: int) -> str:
    return f"""
  br i1 %is_empty, label %done, label %search
search:
  %tried = phi i64 [0, %start], [%retried, %search]
  %retried = add i64 %tried, 1
  %place = urem i64 %tried, {SHARING.most_requests}
  %own = getelementptr {_REQUEST}, ptr @requests, i64 %place
  {_fields("own", *_FIELDS[:-1])}
  %was_taken = atomicrmw xchg ptr %own.is_taken, i64 1 acquire
  %is_free = icmp eq i64 %was_taken, 0
  br i1 %is_free, label %post, label %search
post:
  store ptr %data, ptr %own.data
  store ptr %inputs, ptr %own.inputs
  store i64 %positions, ptr %own.positions
  store ptr %outputs, ptr %own.outputs
  store atomic i64 {parts}, ptr %own.left monotonic, align 8
  store atomic i64 {2**parts - 1}, ptr %own.wanted release, align 8
  call void @{helpers.RECRUIT}(ptr %frame, ptr @any_part, i32 {parts // 2})
  br label %work
work:
  %has_worked = call i32 @next_part(ptr %own)
  %is_handed_out = icmp eq i32 %has_worked, 0
  br i1 %is_handed_out, label %check, label %work
check:
  %left = load atomic i64, ptr %own.left acquire, align 8
  %is_complete = icmp eq i64 %left, 0
  br i1 %is_complete, label %leave, label %wait
wait:
  call i32 @{_YIELD}()
  br label %check
leave:
  store atomic i64 0, ptr %own.is_taken release, align 8
  br label %done
done:
  ret void
}}
@requests = internal global [{SHARING.most_requests} x {_REQUEST}] zeroinitializer, align 64
@cursor = internal global i64 0, align 64
declare void @{helpers.RECRUIT}(ptr, ptr, i32)
declare i32 @{_YIELD}()
"""


def _any_part() -> str:
    """Write `@any_part()`, which helpers call. It gives 0 if no request has a part left."""
    return f"""
define internal i32 @any_part() nounwind {{
start:
  br label %look
look:
  %place = phi i64 [0, %start], [%next_place, %next]
  %each = getelementptr {_REQUEST}, ptr @requests, i64 %place
  {_fields("each", "wanted")}
  %wanted = load atomic i64, ptr %each.wanted monotonic, align 8
  %is_served = icmp eq i64 %wanted, 0
  br i1 %is_served, label %next, label %help
next:
  %next_place = add i64 %place, 1
  %has_requests = icmp ult i64 %next_place, {SHARING.most_requests}
  br i1 %has_requests, label %look, label %idle
help:
  call i32 @next_part(ptr %each)
  ret i32 1
idle:
  ret i32 0
}}
"""


def _next_part(parts: int, chunk: int, blocks: int, n_outputs: int) -> str:
    """Write `@next_part(request)`, which gives 0 if the request has no part left.

    The number of blocks is part of the text, so all requests to one loop have the same.
    """
    return f"""
declare i64 @llvm.cttz.i64(i64, i1)
define internal i32 @next_part(ptr %lead) nounwind {{
start:
  %list = alloca [{SHARING.most_requests} x ptr]
  {_fields("lead", "wanted")}
  %wanted = load atomic i64, ptr %lead.wanted monotonic, align 8
  %is_served = icmp eq i64 %wanted, 0
  br i1 %is_served, label %idle, label %choose
idle:
  ret i32 0
choose:
  %cursor = load atomic i64, ptr @cursor monotonic, align 8
  %again = shl i64 %wanted, {parts}
  %twice = or i64 %wanted, %again
  %ahead = lshr i64 %twice, %cursor
  %skipped = call i64 @llvm.cttz.i64(i64 %ahead, i1 false)
  %turn = add i64 %cursor, %skipped
  %part = urem i64 %turn, {parts}
  store atomic i64 %part, ptr @cursor monotonic, align 8
  %offset = mul i64 %part, {n_outputs}
  %scaled = mul i64 %part, {blocks}
  %begin = udiv i64 %scaled, {parts}
  %scaled_next = add i64 %scaled, {blocks}
  %limit = udiv i64 %scaled_next, {parts}
  %count = call i64 @claim(ptr %lead, i64 %part, ptr %list)
  %is_lost = icmp eq i64 %count, 0
  br i1 %is_lost, label %done, label %chunk
chunk:
  %first = phi i64 [%begin, %choose], [%end, %serve]
  %further = add i64 %first, {chunk}
  %end = call i64 @llvm.umin.i64(i64 %further, i64 %limit)
  %has_rows = icmp ult i64 %first, %limit
  br i1 %has_rows, label %serve, label %report
serve:
  %i = phi i64 [0, %chunk], [%next_i, %serve]
  %served.at = getelementptr ptr, ptr %list, i64 %i
  %served = load ptr, ptr %served.at
  {_fields("served", "data", "inputs", "positions", "outputs")}
  %data = load ptr, ptr %served.data
  %inputs = load ptr, ptr %served.inputs
  %positions = load i64, ptr %served.positions
  %outputs = load ptr, ptr %served.outputs
  %totals = getelementptr double, ptr %outputs, i64 %offset
  call void @rows(ptr %data, i64 %first, i64 %end, ptr %inputs, i64 %positions, ptr %totals)
  %next_i = add i64 %i, 1
  %has_unserved = icmp ult i64 %next_i, %count
  br i1 %has_unserved, label %serve, label %chunk
report:
  %j = phi i64 [0, %chunk], [%next_j, %report]
  %told.at = getelementptr ptr, ptr %list, i64 %j
  %told = load ptr, ptr %told.at
  {_fields("told", "left")}
  atomicrmw sub ptr %told.left, i64 1 release
  %next_j = add i64 %j, 1
  %has_untold = icmp ult i64 %next_j, %count
  br i1 %has_untold, label %report, label %done
done:
  ret i32 1
}}
"""


def _claim(is_shared: bool) -> str:
    """Write `@claim(lead, part, list)`, which takes a part from the lead, or from all if shared.

    It lists the requests that wanted it, and counts them. None can end before this thread reports
    the part.
    """
    first, count = ("@requests", SHARING.most_requests) if is_shared else ("%lead", 1)
    return f"""
define internal i64 @claim(ptr %lead, i64 %part, ptr %list) nounwind {{
start:
  %bit = shl i64 1, %part
  %others = xor i64 %bit, -1
  br label %look
look:
  %place = phi i64 [0, %start], [%next_place, %next]
  %count = phi i64 [0, %start], [%new_count, %next]
  %each = getelementptr {_REQUEST}, ptr {first}, i64 %place
  {_fields("each", "wanted")}
  %wanted = load atomic i64, ptr %each.wanted monotonic, align 8
  %seen = and i64 %wanted, %bit
  %is_wanted = icmp ne i64 %seen, 0
  br i1 %is_wanted, label %take, label %next
take:
  %before = atomicrmw and ptr %each.wanted, i64 %others acquire
  %kept = and i64 %before, %bit
  %won = lshr i64 %kept, %part
  %entry = getelementptr ptr, ptr %list, i64 %count
  store ptr %each, ptr %entry
  br label %next
next:
  %gained = phi i64 [0, %look], [%won, %take]
  %new_count = add i64 %count, %gained
  %next_place = add i64 %place, 1
  %has_requests = icmp ult i64 %next_place, {count}
  br i1 %has_requests, label %look, label %done
done:
  ret i64 %new_count
}}
"""
