"""Write a loop's pass over the data, which chains on other threads share if the data is large.

Once the data outgrows the caches, chains that each stream it wait for memory. So it is cut into
parts, and every call posts a request. Each calling thread then takes the next part, in a circle,
and computes it for all the requests that lack it, until its own is complete. The rows are thus
split over the cores, and each is read once for all the chains.

Every part has its own totals, which are added up in order afterwards. So no result depends on which
thread computed what, or on how many there are.
"""

import os

from leapjet.lowering.fused.packing import Layout

# All positions go over this much data before any goes on, so the cache serves them.
CHUNK_BYTES = 2**16
# Less data stays in the cache that the cores have in common.
LEAST_SHARED_BYTES: float = 24 * 2**20
PARTS = 32
# The parts' totals are written, and then read again. They may be this share of the data at most.
LARGEST_SHARE_IN_TOTALS = 1 / 8
# Further calls wait for one of these to end.
MOST_REQUESTS = 256

_YIELD = "SwitchToThread" if os.name == "nt" else "sched_yield"
_START = """
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare i64 @llvm.umin.i64(i64, i64)
define internal void @loop(ptr %data, i64 %blocks, ptr %inputs, i64 %positions, ptr %outputs)
nounwind {{
start:
  %bytes = mul i64 %positions, {size}
  call void @llvm.memset.p0.i64(ptr %outputs, i8 0, i64 %bytes, i1 false)
  %is_empty = icmp eq i64 %positions, 0"""
# A request fills a cache line. `wanted` has a bit for each part that no thread has taken, and
# `left` counts the parts that are not complete.
_FIELDS = ("is_taken", "wanted", "left", "data", "inputs", "positions", "outputs", "unused")


def count_parts(layout: Layout, n_outputs: int) -> int:
    """Count the parts of a pass. With one, it is not shared."""
    size = layout.blocks * layout.block_bytes
    has_few_totals = 8 * PARTS * n_outputs <= LARGEST_SHARE_IN_TOTALS * size
    return PARTS if size >= LEAST_SHARED_BYTES and has_few_totals else 1


def pass_text(layout: Layout, n_outputs: int, parts: int) -> str:
    """Write `@loop(data, blocks, inputs, positions, outputs)`, which calls `assembly`'s `@rows`.

    For each position, the outputs are `n_outputs` totals for each part.
    """
    chunk = max(16, CHUNK_BYTES // max(1, layout.block_bytes))
    start = _START.format(size=8 * n_outputs * parts)
    return start + (_alone(chunk) if parts == 1 else _shared(chunk, layout.blocks, n_outputs))


def _alone(chunk: int) -> str:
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


def _shared(chunk: int, blocks: int, n_outputs: int) -> str:
    """The number of blocks is part of the text, so all requests to one loop have the same."""
    request = f"[{len(_FIELDS)} x i64]"
    return f"""
  br i1 %is_empty, label %done, label %search
search:
  %tried = phi i64 [0, %start], [%retried, %search]
  %retried = add i64 %tried, 1
  %place = urem i64 %tried, {MOST_REQUESTS}
  %own = getelementptr {request}, ptr @requests, i64 %place
  {_fields("own", *_FIELDS[:-1])}
  %was_taken = atomicrmw xchg ptr %own.is_taken, i64 1 acquire
  %is_free = icmp eq i64 %was_taken, 0
  br i1 %is_free, label %post, label %search
post:
  store ptr %data, ptr %own.data
  store ptr %inputs, ptr %own.inputs
  store i64 %positions, ptr %own.positions
  store ptr %outputs, ptr %own.outputs
  store atomic i64 {PARTS}, ptr %own.left monotonic, align 8
  store atomic i64 {2**PARTS - 1}, ptr %own.wanted release, align 8
  br label %work
work:
  call void @next_part()
  %left = load atomic i64, ptr %own.left acquire, align 8
  %is_complete = icmp eq i64 %left, 0
  br i1 %is_complete, label %leave, label %work
leave:
  store atomic i64 0, ptr %own.is_taken release, align 8
  br label %done
done:
  ret void
}}
@requests = internal global [{MOST_REQUESTS} x {request}] zeroinitializer, align 64
@turns = internal global i64 0, align 64
declare i32 @{_YIELD}()
{_claim(request)}
define internal void @next_part() nounwind {{
start:
  %list = alloca [{MOST_REQUESTS} x ptr]
  %turn = atomicrmw add ptr @turns, i64 1 monotonic
  %part = urem i64 %turn, {PARTS}
  %offset = mul i64 %part, {n_outputs}
  %scaled = mul i64 %part, {blocks}
  %begin = udiv i64 %scaled, {PARTS}
  %scaled_next = add i64 %scaled, {blocks}
  %limit = udiv i64 %scaled_next, {PARTS}
  %count = call i64 @claim(i64 %part, ptr %list)
  %is_idle = icmp eq i64 %count, 0
  br i1 %is_idle, label %idle, label %chunk
idle:
  call i32 @{_YIELD}()
  ret void
chunk:
  %first = phi i64 [%begin, %start], [%end, %serve]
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
  ret void
}}
"""


def _claim(request: str) -> str:
    """Write `@claim(part, list)`, which takes a part from each request that wants it.

    It lists those requests, and counts them. None can end before this thread reports the part.
    """
    return f"""
define internal i64 @claim(i64 %part, ptr %list) nounwind {{
start:
  %bit = shl i64 1, %part
  %others = xor i64 %bit, -1
  br label %look
look:
  %place = phi i64 [0, %start], [%next_place, %next]
  %count = phi i64 [0, %start], [%new_count, %next]
  %each = getelementptr {request}, ptr @requests, i64 %place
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
  %has_requests = icmp ult i64 %next_place, {MOST_REQUESTS}
  br i1 %has_requests, label %look, label %done
done:
  ret i64 %new_count
}}"""
