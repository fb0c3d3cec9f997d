"""A log probability that is written in JAX becomes a scalar Op here, with its derivatives."""

from collections.abc import Callable, Sequence
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.scalar as ps
from jax import Array
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import Elemwise

from leapjet.lowering.real_ops import RealOp
from leapjet.numerics.special.numerics import elementwise

type Function = Callable[..., Array | tuple[Array, ...]]


class Formula(RealOp):
    """Compute result `part` of `function`, differentiated in each argument in `derivatives`."""

    __props__ = ("function", "part", "derivatives")

    def __init__(
        self, function: Function, part: int = 0, derivatives: tuple[int, ...] = ()
    ) -> None:
        self.function, self.part, self.derivatives = function, part, derivatives

    def __str__(self) -> str:
        return f"{self.function.__name__}[{self.part}]" + "".join(f"'{i}" for i in self.derivatives)

    def on_device(self, *arguments: Array) -> Array:
        """Compute on JAX arrays, in their precision."""
        return _compiled(self.function, self.derivatives)(*arguments)[self.part]

    def on_host(self, *arguments: np.ndarray | float) -> np.ndarray:
        """Compute in float64 on the CPU, also in the middle of a trace."""
        arrays = np.broadcast_arrays(*(np.asarray(argument, float) for argument in arguments))
        with jax.core.eval_context(), jax.enable_x64(True), jax.default_device("cpu"):
            return np.array(self.on_device(*map(jnp.asarray, arrays)))

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], changes: Sequence[Variable]
    ) -> list[Variable]:
        """An entry that a switch passes over adds nothing, even if its derivative is infinite."""
        (change,) = changes
        derivatives = (
            Formula(self.function, self.part, (*self.derivatives, i)) for i in range(len(inputs))
        )
        return [
            ps.switch(ps.eq(change, 0), 0, change * derivative(*inputs))
            for derivative in derivatives
        ]


def applied(function: Function, *arguments: Variable | float, part: int = 0) -> Variable:
    """Apply one result of `function` to tensors, entry by entry."""
    return Elemwise(Formula(function, part))(*arguments)


@cache
def _compiled(function: Function, derivatives: tuple[int, ...]) -> Callable[..., Array]:
    """Give all results at once, so that the two tails at a point share their work."""

    def results(*arguments: Array) -> list[Array]:
        """Differentiate, in the last of the derivatives, the results for those before it."""
        if not derivatives:
            return jax.tree.leaves(function(*arguments))
        i = derivatives[-1]

        def along(moved: Array) -> Array:
            """Give the results as a function of that one argument."""
            return _compiled(function, derivatives[:-1])(*arguments[:i], moved, *arguments[i + 1 :])

        values, changes = jax.jvp(along, (arguments[i],), (jnp.ones_like(arguments[i]),))
        # Where a probability is 0 or has reached 1, the chain rule may multiply 0 by infinity.
        return [
            jnp.where(jnp.isinf(value) | ((value == 0) & ~jnp.isfinite(change)), 0, change)
            for value, change in zip(values, changes, strict=True)
        ]

    return elementwise(results)  # type: ignore[arg-type]
