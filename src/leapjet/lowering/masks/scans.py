"""Turn a scan that stops early, or whose length varies, into one that takes its most steps."""

from collections.abc import Sequence
from dataclasses import replace

import pytensor.tensor as pt
from pytensor.gradient import zero_grad
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.scan.op import Scan, ScanInfo

from leapjet.lowering.masks.operations import bounded_length
from leapjet.lowering.masks.ragged import Bounded, Form, Ragged, length_of, padded


def like(op: Scan, inputs: Sequence[Variable], outputs: Sequence[Variable], info: ScanInfo) -> Scan:
    """Make a scan with the settings of `op`, and another body."""
    options = {"mode": op.mode, "truncate_gradient": op.truncate_gradient, "name": op.name}
    return Scan(list(inputs), list(outputs), info, **options)


def full_length(op: Scan, forms: list[Form]) -> list[Form] | None:
    """Rebuild the scan to take its most steps, with ragged outputs, or give None if it cannot.

    Steps past the end repeat the first step's work, whose values and checks are good. Their results
    are padding, so no gradient comes from them.
    """
    steps, info = forms[0], op.info
    buffers = op.outer_mitmot(forms) + op.outer_mitsot(forms) + op.outer_sitsot(forms)
    whole = op.outer_untraced_sit_sot(forms) + op.outer_non_seqs(forms)
    if (
        op.truncate_gradient != -1
        or any(isinstance(form, Ragged) for form in whole)
        or any(isinstance(f, Ragged) and f.axis for f in op.outer_seqs(forms) + buffers)
    ):
        return None
    most = pt.as_tensor(steps.bound if isinstance(steps, Bounded) else steps)
    asked = bounded_length(steps) if isinstance(steps, Bounded) else most
    sequences = [padded(form) for form in op.outer_seqs(forms)]
    arrays = [padded(form) for form in buffers]
    reads = [*info.normalized_mit_mot_in_slices]
    reads += [[t - min(taps) for t in taps] for taps in info.tap_array[info.n_mit_mot :]]
    firsts = [sequence[0] for sequence in sequences]
    firsts += [array[row] for array, rows in zip(arrays, reads, strict=True) for row in rows]

    body = op.fgraph.unfreeze()
    fresh = [variable.type() for variable in body.inputs]
    within, going = pt.scalar(dtype="int8"), pt.scalar(dtype="int8")
    live = pt.neq(within & going, 0)
    stand_ins = [variable.type() for variable in fresh[: len(firsts)]]
    given = list(fresh)
    for i, stand_in in enumerate(stand_ins):
        # Integer sequences stay as they are, so that the walk can follow them into slices.
        index = i < info.n_seqs and not isinstance(forms[1 + i], Ragged)
        if not (index and stand_in.dtype.startswith(("int", "uint"))):
            given[i] = pt.switch(live, fresh[i], stand_in)
    outputs = clone_replace(body.outputs, dict(zip(body.inputs, given, strict=True)))
    stop = outputs.pop() if info.as_while else pt.constant(False)
    if not _keep_two_way(op, live, fresh, outputs):
        return None

    n_read, n_written = len(firsts), info.n_mit_mot_outs + info.n_mit_sot + info.n_sit_sot
    longer = like(
        op,
        [within, *fresh[:n_read], going, *fresh[n_read:], *stand_ins],
        [*outputs[:n_written], (live & pt.eq(stop, 0)).astype("int8"), *outputs[n_written:]],
        replace(
            info,
            n_seqs=info.n_seqs + 1,
            sit_sot_in_slices=(*info.sit_sot_in_slices, (-1,)),
            n_non_seqs=info.n_non_seqs + n_read,
            as_while=False,
        ),
    )
    results = longer.make_node(
        most,
        (pt.arange(most) < asked).astype("int8"),
        *sequences,
        *arrays,
        pt.ones(most + 1, "int8"),
        *map(padded, op.outer_untraced_sit_sot(forms)),
        *[most] * info.n_nit_sot,
        *map(padded, op.outer_non_seqs(forms)),
        *(s.type.filter_variable(zero_grad(f)) for s, f in zip(stand_ins, firsts, strict=True)),
    ).outputs[:]
    flags = results.pop(len(arrays))
    taken = pt.minimum(flags[:-1].astype("int64").sum(), asked) if info.as_while else asked
    lengths = [length_of(buffer, 0) for buffer in op.outer_mitmot(forms)]
    lengths += [taken - min(taps) for taps in info.tap_array[info.n_mit_mot :]]
    lengths += [taken] * info.n_nit_sot
    traces = [Ragged(result, 0, n) for result, n in zip(results, lengths, strict=False)]
    return [*traces, *results[len(traces) :]]


def _keep_two_way(
    op: Scan, live: Variable, inputs: list[Variable], outputs: list[Variable]
) -> bool:
    """Make idle steps write back what they read from mit-mots, if they read all they write."""
    read, written = op.info.n_seqs, 0
    for reads, writes in zip(op.info.mit_mot_in_slices, op.info.mit_mot_out_slices, strict=True):
        for tap in writes:
            if tap not in reads:
                return False
            outputs[written] = pt.switch(live, outputs[written], inputs[read + reads.index(tap)])
            written += 1
        read += len(reads)
    return True
