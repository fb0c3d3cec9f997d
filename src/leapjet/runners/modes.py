"""Climb to a mode of a target, by leapjet's optimiser or by one of SciPy's that the user names."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult

from leapjet.errors import ArgumentError, CallError, LeapjetError
from leapjet.inference.optimizer import Limits, maximize_directly
from leapjet.model.diagnosis import diagnose
from leapjet.model.starts import Point
from leapjet.runners.blas import blas_threads
from leapjet.target.curvature import Curvature
from leapjet.target.target import Target

# Float32 cannot show the last small gains that SciPy's default of 2e-9 waits for.
SINGLE_TOLERANCE = 1e-7
# A point this far below the mode is about a seventh of a standard deviation from it.
LARGEST_SHORTFALL = 0.01


@dataclass(frozen=True)
class Method:
    """One of `scipy.optimize.minimize`'s methods, with the derivatives that it is to be given."""

    name: str
    gradient: bool = True
    hessian: bool = False
    hessian_product: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    hopping: Mapping[str, Any] | None = None
    """The options of `basinhopping`, if it is to run around the method."""

    @property
    def is_free(self) -> bool:
        """Whether the user has set no bound and no constraint."""
        return self.options.keys().isdisjoint({"bounds", "constraints"})


class Optimum(NamedTuple):
    """The point at which the optimiser ended, and its own account, which says if it converged."""

    point: Point
    result: OptimizeResult


class Loss:
    """The negative log density in the `moving` value variables, which are joined in one vector.

    The others stay as they are in `start`. By default the continuous ones move.
    """

    def __init__(
        self,
        target: Target,
        start: Point,
        moving: Collection[str] | None = None,
        curvature: Curvature | None = None,
    ) -> None:
        coordinates = target.coordinates
        continuous = coordinates.names[: coordinates.n_continuous]
        moving = continuous if moving is None else moving
        names = [value.name for value in target.graphs.model.value_vars if value.name in moving]
        self.shapes = {name: start[name].shape for name in names}
        self.first = np.concatenate([[], *(start[name].ravel() for name in names)])
        self.is_continuous = set(names) <= set(continuous)
        self.is_precise = target.precision.is_full
        self._target, self._start, self._curvature = target, start, curvature
        # A discrete entry has no place in a position, and is given the slope of 0 that follows it.
        places = {name: np.full(start[name].size, coordinates.size) for name in names}
        for number, name in enumerate(continuous):
            places[name] = np.arange(coordinates.size)[coordinates.entries(number)]
        self._places = np.concatenate([np.zeros(0, int), *(places[name] for name in names)])
        first = -self._evaluate(start)[0]
        self._wall = first + max(abs(first), 1)

    def point(self, x: np.ndarray) -> Point:
        """Return the point of the model that a vector stands for."""
        point, used = dict(self._start), 0
        for name, shape in self.shapes.items():
            size = math.prod(shape)
            point[name] = x[used : used + size].reshape(shape).astype(point[name].dtype)
            used += size
        return point

    def log_density(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Evaluate the log density and its gradient, which need not be finite."""
        logp, gradient = self._evaluate(self.point(x))
        return logp, np.append(gradient, 0)[self._places]

    def value_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Evaluate the loss. Where it is not finite, it is a plateau above its value at the start.

        A line search steps back from that, whereas at an infinity it stops and claims success.
        """
        logp, gradient = self.log_density(x)
        if np.isfinite(logp) and np.isfinite(gradient).all():
            return -logp, -gradient
        return self._wall, np.zeros_like(gradient)

    def value(self, x: np.ndarray) -> float:
        """Evaluate the loss alone."""
        logp, _ = self._evaluate(self.point(x))
        return -logp if np.isfinite(logp) else self._wall

    def hessian_product(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Multiply a direction by the Hessian of the loss."""
        assert self._curvature is not None
        coordinates, point = self._target.coordinates, self.point(x)
        values = [point[name] for name in coordinates.names]
        position = np.concatenate([v.ravel() for v in values[: coordinates.n_continuous]])
        whole = np.zeros(coordinates.size + 1)
        whole[self._places] = direction
        product = self._curvature(position, values[coordinates.n_continuous :], whole[:-1])
        return -np.append(product, 0)[self._places]

    def with_hessian(self, x: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Evaluate the loss, its gradient and its Hessian, which is 0 where it is not finite."""
        hessian = np.array([self.hessian_product(x, unit) for unit in np.eye(len(x))])
        return *self.value_and_gradient(x), np.where(np.isfinite(hessian), hessian, 0)

    def _evaluate(self, point: Point) -> tuple[float, np.ndarray]:
        return self._target.logdensity_and_grad(*self._target.coordinates.from_model(point))


def usable_start(target: Target, candidates: Iterable[Point], chain: int = 0) -> Point:
    """Return the first point with a finite density and gradient, or raise why there is none."""
    for point in candidates:
        position, discrete = target.coordinates.from_model(point)
        logp, gradient = target.logdensity_and_grad(position, discrete)
        if np.isfinite([logp, *gradient, *position]).all():
            return point
    raise diagnose(target.starts[chain])


def maximize(loss: Loss, limits: Limits, advance: Callable[[int], None]) -> Optimum:
    """Run leapjet's optimiser from the loss's start. `advance` is told of each evaluation."""
    count = 0

    def density(x: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal count
        count += 1
        advance(1)
        return loss.log_density(x)

    with blas_threads():
        point, has_arrived, steps = maximize_directly(density, loss.first, limits, loss.is_precise)
    if has_arrived:
        message = "The log density rises no further."
    elif steps >= limits.steps:
        message = f"It has taken {steps} steps. Allow more with `maxiter`."
    else:
        message = "The density rises up to a point where it is not finite, as at a scale of 0."
    result = OptimizeResult(x=point.position, fun=-point.logp, jac=-point.gradient, nit=steps)
    result.update(nfev=count, njev=count, status=int(not has_arrived))
    result.update(success=has_arrived, message=message)
    return Optimum(loss.point(point.position), result)


def minimize(loss: Loss, method: Method, progress: bool = False) -> Optimum:
    """Run one of SciPy's optimisers from the loss's start."""
    # PyMC runs SciPy through this, which takes long to import.
    import better_optimize

    first = loss.first
    if not first.size:
        return Optimum(loss.point(first), OptimizeResult(x=first, success=True))
    function: Any = loss.value_and_gradient if method.gradient else loss.value
    function = loss.with_hessian if method.hessian else function
    product = loss.hessian_product if method.hessian_product else None
    inner = {"method": method.name, "hessp": product, **method.options}
    if method.name == "L-BFGS-B" and not loss.is_precise and not {"tol", "options"} & inner.keys():
        inner.setdefault("ftol", SINGLE_TOLERANCE)
    try:
        with blas_threads():
            if method.hopping is None:
                result = better_optimize.minimize(function, first, progressbar=progress, **inner)
            else:
                result = better_optimize.basinhopping(
                    function, first, progressbar=progress, minimizer_kwargs=inner, **method.hopping
                )
    except LeapjetError:
        raise
    except (TypeError, ValueError) as error:
        kind = CallError if isinstance(error, TypeError) else ArgumentError
        raise kind(f"The optimiser cannot use its options: {error}") from None
    x = np.asarray(result.x)
    # These methods stop by the size of a step or a gradient, and so depend on the units.
    if result.get("success", True) and method.is_free and loss.is_continuous:
        logp, gradient = loss.log_density(x)
        if np.isfinite([logp, *gradient]).all():
            enough = Limits(height=logp + LARGEST_SHORTFALL + 1e-7 * abs(logp))
            end = maximize_directly(loss.log_density, x, enough, loss.is_precise)
            if end.point.logp > enough.height:
                result["success"] = False
                result["message"] = (
                    f"'{method.name}' has stopped short of the mode, as it does if the unknowns "
                    "differ much in scale. Leave out `method`, or rescale them."
                )
    return Optimum(loss.point(x), result)
