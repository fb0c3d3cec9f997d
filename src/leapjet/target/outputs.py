"""From the sampler's draws to the variables that the user asked for."""

import threading
from collections.abc import Sequence

import jax
import numpy as np

from leapjet.backend.precision import Precision, widened
from leapjet.errors import ArgumentError, UnsupportedError, quoted
from leapjet.model.batches import Batches
from leapjet.model.graphs import Graphs
from leapjet.target.flat import Layout

_COMPILING = threading.Lock()


def chosen_names(graphs: Graphs, var_names: Sequence[str] | str | None) -> list[str]:
    names = [variable.name for variable in graphs.model.unobserved_RVs]
    if var_names is None:
        return names
    wanted = [
        getattr(v, "name", v) for v in ([var_names] if isinstance(var_names, str) else var_names)
    ]
    if unknown := [name for name in wanted if name not in names]:
        raise ArgumentError(
            f"var_names holds {quoted(unknown)}, but the model's free variables and "
            f"Deterministics are {quoted(names)}."
        )
    return [name for name in names if name in wanted]


def _on_host(form: jax.ShapeDtypeStruct, precision: Precision) -> jax.ShapeDtypeStruct:
    """Results have 64 bits at any precision, since means of many draws need them."""
    halved = not precision.is_full and form.dtype.kind == "i" and form.dtype.itemsize == 4
    return jax.ShapeDtypeStruct(form.shape, np.int64 if halved else widened(form.dtype))


class Outputs:
    """Traced when it is made, so that a Deterministic that cannot run fails before sampling."""

    def __init__(
        self,
        graphs: Graphs,
        layout: Layout,
        names: Sequence[str],
        precision: Precision,
        device: jax.Device,
    ) -> None:
        self._layout = layout
        self._deterministics = {variable.name for variable in graphs.model.deterministics}
        self._computed = tuple(name for name in names if name not in layout.names)
        self.forms = dict(zip(layout.names, layout.forms, strict=True))
        self.batches = None
        if self._computed:
            try:
                bound = graphs.bind(graphs.constrained(self._computed), layout.forms, precision)
            except UnsupportedError as error:
                raise UnsupportedError(
                    f"{error}\nOr leave the Deterministic out, with var_names."
                ) from None
            self.batches = Batches(bound, device)
            self.forms.update(zip(self._computed, bound.trace.outputs, strict=True))
        self.forms = {name: _on_host(self.forms[name], precision) for name in names}

    def compile(self) -> None:
        if self.batches:
            with _COMPILING:
                self.batches.compile()

    def of(
        self, position: np.ndarray, discrete: Sequence[np.ndarray], seed: np.ndarray, first: int
    ) -> tuple[dict[str, np.ndarray], int, Exception | None]:
        """For (chain, draw, ...) from draw `first` on. Also how many draws failed a check, and why.

        Their Deterministics are NaN, since raising would cost the user the whole run.
        """
        values = self._layout.unflatten(position, discrete)
        found = dict(zip(self._layout.names, values, strict=True))
        count, error = 0, None
        if self.batches:
            self.compile()
            chains, draws = position.shape[:2]
            by_draw = [value.swapaxes(0, 1) for value in values]
            results, faults = self.batches.whole(by_draw, (draws, chains), seed, first * chains)
            if count := int(np.count_nonzero(faults)):
                error = self.batches.bound.trace.errors[faults.max() - 1]
            for name, result in zip(self._computed, results, strict=True):
                if count and name in self._deterministics:
                    result = result if result.dtype.kind in "fc" else result.astype(float)
                    result[faults > 0] = np.nan
                found[name] = result.swapaxes(0, 1)
        wide = {
            name: found[name].astype(np.result_type(found[name], form.dtype), copy=False)
            for name, form in self.forms.items()
        }
        return wide, count, error
