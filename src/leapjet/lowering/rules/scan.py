"""These rules lower `Scan` to a loop on the device, or step by step if its shapes change.

PyTensor names a scan's outputs by their *taps*, the earlier rows that a step reads. A nit-sot has
none, a sit-sot reads the last row, and a mit-sot reads several. A mit-mot also writes several.
"""

import operator
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from pytensor.graph.basic import Apply
from pytensor.scan.op import Scan

from leapjet.lowering import recurrences
from leapjet.lowering.registry import host_rule, traced_rule
from leapjet.lowering.values import NeedsValue, Stepwise, Value, is_traced, shape_of
from leapjet.lowering.walk import Walk

# Compile time grows with each step that is written out; past this many it takes many minutes.
MOST_UNROLLED_STEPS = 2000


class ScanState(NamedTuple):
    """One step hands this to the next: the rows of each buffer that later taps can reach."""

    two_way: list[list[Value]]
    """These rows are of mit-mot buffers, which a step reads and overwrites, as in gradients."""
    history: list[list[Value]]
    """These rows are of mit-sot and sit-sot buffers, with the oldest first."""
    untraced: list[Value]


class _Loop:
    """A loop holds a Scan node's inputs, sorted by their role."""

    def __init__(self, walk: Walk, node: Apply, values: Sequence[Value]) -> None:
        op, values = node.op, list(values)
        self.walk, self.op, self.node = walk, op, node
        self.steps = int(walk.known(values[0]))
        self.sequences = op.outer_seqs(values)
        if self.steps < 0 or any(shape_of(s)[0] < self.steps for s in self.sequences):
            lengths = [shape_of(sequence)[0] for sequence in self.sequences]
            raise ValueError(
                f"it is to take {self.steps} steps over sequences of lengths {lengths}"
            )
        self.two_way = op.outer_mitmot(values)
        self.reads = op.info.normalized_mit_mot_in_slices
        self.writes = op.info.normalized_mit_mot_out_slices
        self.reach = [max(r + w) for r, w in zip(self.reads, self.writes, strict=True)]
        self.buffers = op.outer_mitsot(values) + op.outer_sitsot(values)
        self.taps = op.info.mit_sot_in_slices + op.info.sit_sot_in_slices
        self.sizes = op.outer_nitsot(values)
        self.constants = op.outer_non_seqs(values)
        self.start = ScanState(
            [self.rows(b, n) for b, n in zip(self.two_way, self.reach, strict=True)],
            [self.rows(b, -min(taps)) for b, taps in zip(self.buffers, self.taps, strict=True)],
            op.outer_untraced_sit_sot(values),
        )

    def part(self, value: Value, index: int | slice) -> Value:
        if is_traced(value):
            return self.walk.array(value)[index]
        return self.walk.derive(operator.getitem, value, (index, ...))

    def rows(self, value: Value, count: int) -> list[Value]:
        return [self.part(value, i) for i in range(count)]

    def streams(self) -> list[Value]:
        """List what a step reads afresh: the sequences, then the leading row of each mit-mot."""
        offsets = [0] * len(self.sequences) + self.reach
        pairs = zip(self.sequences + self.two_way, offsets, strict=True)
        return [self.part(value, slice(offset, offset + self.steps)) for value, offset in pairs]

    def step(
        self, state: ScanState, fresh: Sequence[Value]
    ) -> tuple[ScanState, list[Value], Value]:
        """Take a step. Give the next state, each buffer's finished row, and whether to stop."""
        op, n_sequences = self.op, len(self.sequences)
        windows = [[*w, row] for w, row in zip(state.two_way, fresh[n_sequences:], strict=True)]
        inputs = [
            *fresh[:n_sequences],
            *_tapped(windows, self.reads),
            *_tapped(state.history, self.taps),
            *state.untraced,
            *self.constants,
        ]
        outputs = iter(self.walk.run(op.fgraph, inputs))
        for window, taps in zip(windows, self.writes, strict=True):
            for tap in taps:
                window[tap] = next(outputs)
        history = [[*past[1:], next(outputs)] for past in state.history]
        mapped = [next(outputs) for _ in self.sizes]
        untraced = [next(outputs) for _ in state.untraced]
        finished = [window[0] for window in windows] + [past[-1] for past in history] + mapped
        return ScanState([w[1:] for w in windows], history, untraced), finished, next(outputs, None)

    def outputs(self, state: ScanState, traces: Sequence[Any], xp: ModuleType) -> list[Value]:
        """Assemble the buffers. Each holds the latest rows that fit, as in PyTensor's own loop."""
        array = self.walk.array
        results = []
        rest = iter(traces)
        for buffer, window, reach in zip(self.two_way, state.two_way, self.reach, strict=True):
            trace = next(rest)
            untouched = array(buffer)[len(trace) + reach :]
            results.append(
                xp.concatenate([trace, *(array(row)[None] for row in window), untouched])
            )
        for buffer, past in zip(self.buffers, self.start.history, strict=True):
            trace = xp.concatenate([*(array(row)[None] for row in past), next(rest)])
            results.append(self._fitted(trace, shape_of(buffer)[0], xp))
        results += [self._fitted(next(rest), int(self.walk.known(size)), xp) for size in self.sizes]
        return results + state.untraced

    def _fitted(self, trace: Any, size: int, xp: ModuleType) -> Any:
        if len(trace) >= size or self.op.info.as_while:
            return trace[max(len(trace) - size, 0) :]
        return xp.concatenate([trace, xp.zeros((size - len(trace), *trace.shape[1:]), trace.dtype)])


def _tapped(windows: Sequence[list[Value]], taps: Sequence[Sequence[int]]) -> list[Value]:
    return [window[tap] for window, own in zip(windows, taps, strict=True) for tap in own]


@traced_rule(Scan)
def scan(walk: Walk, node: Apply, *values: Value) -> list[Value]:
    """Lower a scan to one loop if its shapes are fixed, and otherwise write out its steps."""
    loop = _Loop(walk, node, values)
    try:
        return _until(loop) if node.op.info.as_while else _rolled(loop)
    except NeedsValue as error:
        if loop.steps > MOST_UNROLLED_STEPS and not node.op.info.as_while:
            raise NeedsValue(
                f"{error}\nA scan whose shapes change is written out step by step, up to "
                f"{MOST_UNROLLED_STEPS} steps; this one has {loop.steps}."
            ) from None
    return _unrolled(loop, jnp)


@host_rule(Scan)
def scan_on_host(node: Apply, *values: Any) -> list[Any]:
    return _unrolled(_Loop(Walk(), node, values), np)


def _arrays(loop: _Loop, tree: Any) -> Any:
    return jax.tree.map(loop.walk.array, tree)


def _device_step(loop: _Loop, streams: list[Value], state: ScanState, count: jax.Array) -> Any:
    def row(stream: Value) -> Value:
        held: Any = getattr(stream, "value", stream)
        if not is_traced(stream) and np.dtype(held.dtype).kind in "biu":
            return Stepwise(stream, count)
        return loop.walk.array(Stepwise(stream, count))

    following, finished, stop = _arrays(loop, loop.step(state, [row(stream) for stream in streams]))
    if jax.tree.map(np.shape, following) != jax.tree.map(np.shape, state):
        raise NeedsValue
    return following, finished, stop


def _rolled(loop: _Loop) -> list[Value]:
    streams = loop.streams()
    if loop.steps == 0:
        return _unrolled(loop, jnp)
    step = loop.walk.nested(lambda state, i: _device_step(loop, streams, state, i), loop.steps)

    def numbered(state: ScanState, number: Any) -> Any:
        (state, finished, _), fault = step(state, number)
        return state, (finished, fault)

    run = _counted if loop.walk.platform == "cpu" else recurrences.scan
    state, (traces, faults) = run(numbered, _arrays(loop, loop.start), loop.steps)
    loop.walk.absorb(faults)
    return loop.outputs(state, traces, jnp)


def _counted(step: recurrences.Step, start: ScanState, length: int) -> tuple[ScanState, Any]:
    def body(carry: tuple[ScanState, Any], _: None) -> Any:
        state, outputs = step(*carry)
        return (state, carry[1] + 1), outputs

    (state, _), outputs = lax.scan(body, (start, np.int32(0)), length=length)
    return state, outputs


def _until(loop: _Loop) -> list[Value]:
    """Lower a scan that stops on a traced condition. It must keep only its last rows."""
    walk, streams = loop.walk, loop.streams()
    room = [shape_of(buffer)[0] for buffer in loop.buffers]
    if (
        loop.two_way
        or loop.steps == 0
        or any(size > len(past) + 1 for size, past in zip(room, loop.start.history, strict=True))
        or any(walk.known(size) != 1 for size in loop.sizes)
    ):
        raise NeedsValue
    step = walk.nested(lambda state, i: _device_step(loop, streams, state, i))
    n_checks = len(walk.errors)

    def advance(count: Any, state: ScanState, fault: Any) -> tuple[Any, ...]:
        (following, finished, stop), failed = step(state, count)
        fault = fault if failed is None else jnp.maximum(fault, failed)
        oldest = [past[0] for past in state.history]
        return count + 1, following, fault, jnp.asarray(stop, bool), oldest, finished[len(room) :]

    start: tuple[Any, ...] = (np.int32(0), _arrays(loop, loop.start), np.int32(0))
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(advance, *start)[3:])
    _, state, fault, _, oldest, mapped = lax.while_loop(
        lambda carry: (carry[0] < loop.steps) & ~carry[3],
        lambda carry: advance(*carry[:3]),
        (*start, *blank),
    )
    walk.absorb(fault if len(walk.errors) > n_checks else None)
    kept = zip(oldest, state.history, room, strict=True)
    buffers = [jnp.stack([first, *past][-size:]) for first, past, size in kept]
    return buffers + [row[None] for row in mapped] + state.untraced


def _unrolled(loop: _Loop, xp: ModuleType) -> list[Value]:
    state = loop.start
    streams = loop.streams()
    rows = []
    for i in range(loop.steps):
        state, finished, stop = loop.step(state, [loop.part(stream, i) for stream in streams])
        rows.append([loop.walk.array(row) for row in finished])
        if stop is not None and loop.walk.known(stop):
            break
    if rows:
        return loop.outputs(state, [xp.stack(trace) for trace in zip(*rows, strict=True)], xp)
    empty = [loop.walk.array(buffer)[:0] for buffer in loop.two_way + loop.buffers]
    for output in loop.op.outer_nitsot_outs(loop.node.outputs):
        empty.append(xp.zeros([0, *(n or 0 for n in output.type.shape[1:])], output.type.dtype))
    return loop.outputs(state, empty, xp)
