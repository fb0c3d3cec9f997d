"""A model's data as a value, so that other data can be used without changing the model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import numpy as np
import xarray as xr
from pymc.model.core import BaseModel
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import graph_inputs

from leapjet.errors import ArgumentError, CallError, DataError, quoted
from leapjet.lowering.boundary import is_rng
from leapjet.lowering.host import as_host
from leapjet.lowering.inputs import checked, form_of, is_tracer
from leapjet.lowering.program import BoundFunction, Program
from leapjet.lowering.walk import Walk


@dataclass(frozen=True, eq=False)
class ModelData:
    """Each shared variable or constant has the value in `overrides`, or else its own."""

    overrides: Mapping[Variable, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, model: BaseModel, data: Mapping[str, Any] | None) -> Self:
        """Check new values for some of a model's `pm.Data`, which are given by name."""
        return cls() if data is None else cls(_overrides(model, data))

    def __getitem__(self, variable: SharedVariable | Constant) -> Any:
        if isinstance(variable, Constant):
            return variable.data
        if variable in self.overrides:
            value = self.overrides[variable]
        elif is_rng(variable):
            return jax.eval_shape(jax.random.wrap_key_data, np.zeros(2, np.uint32))
        else:
            value = variable.get_value(borrow=True)
        # `pm.set_data` keeps a mask, and makes one of NaN. What lies under it is no data.
        if not np.ma.is_masked(value):
            return value
        if value.dtype.kind != "f":
            raise DataError(
                f"'{variable.name}' has masked entries. Drop or fill them, or model them as "
                "unknowns."
            )
        return value.filled(np.nan)

    @property
    def is_traced(self) -> bool:
        """Whether some of the data exists only inside a caller's `jit` or `vmap`."""
        return any(map(is_tracer, self.overrides.values()))

    def evaluate(
        self,
        graph: FunctionGraph,
        values: Iterable[Any] = (),
        generator: np.random.Generator | None = None,
    ) -> list[np.ndarray]:
        """Evaluate a graph on the host, in float64, which compiles nothing.

        `values` are its first inputs. The others are data, and RNGs that `generator` seeds.
        """
        generator = generator or np.random.default_rng(0)
        inputs = list(values)
        for variable in graph.inputs[len(inputs) :]:
            if is_rng(variable):
                inputs.append(np.random.default_rng(generator.integers(2**63)))
            else:
                inputs.append(self[variable])
        return Walk().run(graph, [*map(as_host, graph.inputs, inputs)])

    def bind(self, program: Program, forms: Sequence[jax.ShapeDtypeStruct]) -> BoundFunction:
        """Trace a program whose first inputs have these forms. Traced data follows as inputs."""
        inputs = list(forms)
        for variable in program.graph.inputs[len(forms) :]:
            value = self[variable]
            inputs.append(
                form_of(variable, value, program.precision) if is_tracer(value) else value
            )
        return program.bind(inputs)


def shared_inputs(outputs: Iterable[Variable]) -> list[SharedVariable]:
    """List the shared variables that the outputs depend on."""
    return [variable for variable in graph_inputs(outputs) if isinstance(variable, SharedVariable)]


def _overrides(model: BaseModel, data: Mapping[str, Any]) -> dict[Variable, Any]:
    """Find the value of each shared variable that `data` replaces, resized dimensions included."""
    if not isinstance(data, Mapping):
        raise CallError(
            f"data takes a dict from pm.Data names to arrays, not a {type(data).__name__}."
        )
    containers = {v.name: v for v in model.data_vars if isinstance(v, SharedVariable)}
    overrides: dict[Variable, Any] = {}
    sized_by: dict[str, tuple[str, int]] = {}
    for key, value in data.items():
        name = getattr(key, "name", key)
        if name not in containers:
            raise ArgumentError(
                f"'{name}' is not a pm.Data of the model, which has {quoted(containers)}."
            )
        dims = model.named_vars_to_dims.get(name, ())
        if isinstance(value, xr.DataArray) and set(value.dims) == set(dims):
            value = value.transpose(*dims)
        array = checked(containers[name], value)
        overrides[containers[name]] = array
        for dim, length in zip(dims, array.shape, strict=False):
            other, expected = sized_by.setdefault(dim, (name, length))
            if dim is not None and length != expected:
                raise DataError(
                    f"'{name}' has {length} entries along '{dim}', but '{other}' has {expected}. "
                    "Give them the same length."
                )
            if isinstance(model.dim_lengths.get(dim), SharedVariable):
                overrides[model.dim_lengths[dim]] = np.asarray(length)
    return overrides
