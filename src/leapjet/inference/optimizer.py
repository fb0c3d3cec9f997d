"""The one optimiser: L-BFGS, preconditioned by a measured curvature, so that units do not matter.

A climb (Nocedal and Wright 2006, chapter 7) alternates with a new measurement of the curvature. It
has arrived when such a round gains nothing. No tolerance is on a step or a gradient, which have
units; all are on the log density, which has none.

The functions are generators that pass on whatever `evaluate` yields. So a run can do the work in
the sampler's own program, where SciPy's optimisers would need another one compiled.
"""

from collections.abc import Callable, Generator
from typing import NamedTuple, Self

import numpy as np

from leapjet.inference.curvature import Evaluate, Point, diagonal_scales, hessian
from leapjet.options.optimizer import OPTIMIZER


class Limits(NamedTuple):
    """These say when a search ends."""

    steps: int = 15_000
    """The whole Hessian is measured only if that takes at most a tenth as many gradients."""
    rise: float = 1e-8
    """A round that gains less has gained nothing."""
    height: float = np.inf
    """A log density above this is enough."""


class Search(NamedTuple):
    """The highest point so far, and the next step from it."""

    point: Point
    axes: np.ndarray
    """A standard deviation for each coordinate, or the rows of a root of the covariance."""
    step: np.ndarray
    pairs: tuple[tuple[np.ndarray, np.ndarray], ...] = ()
    """The latest steps, each with the fall of the gradient along it."""
    length: float = 1.0
    """The share of `step` to try next."""
    is_bold: bool = False
    """Whether `step` goes on down a steep wall, and is not the quasi-Newton one."""
    tried: int = 0

    @classmethod
    def at(cls, point: Point, axes: np.ndarray, tried: int = 0) -> Self:
        """Begin with Newton's step under this curvature."""
        return cls(point, axes, _newton_step(point.gradient, axes, ()), tried=tried)

    @property
    def proposal(self) -> np.ndarray:
        """The position to evaluate next."""
        return self.point.position + self.length * self.step

    @property
    def expected_rise(self) -> float:
        """How far the mode lies above this point, as far as the known curvature tells."""
        return np.inf if self.is_bold else float(self.point.gradient @ self.step / 2)

    @property
    def is_lost(self) -> bool:
        """Whether no step along the present direction leads higher."""
        return self.length < OPTIMIZER.shortest_step or not np.isfinite(self.step).all()

    @np.errstate(all="ignore")
    def observe(self, logp: float, gradient: np.ndarray) -> Self:
        """Go to the proposal if it is high enough, and otherwise shorten the step."""
        old, search = self.point, self._replace(tried=self.tried + 1, is_bold=False)
        new = old._replace(position=self.proposal, logp=logp, gradient=gradient)
        step = new.position - old.position
        promised, left, rise = old.gradient @ step, gradient @ step, logp - old.logp
        # Where rounding hides the rise, the slope tells (Hager and Zhang 2005).
        is_flatter = rise > -old.rounding and abs(left) < OPTIMIZER.flattening * promised
        if not (new.is_finite and (rise > max(OPTIMIZER.rise * promised, 0) or is_flatter)):
            if self.is_bold:
                return search._replace(step=_newton_step(old.gradient, self.axes, self.pairs))
            # The top of the parabola through both values with the first slope.
            top = np.nan_to_num(promised / (2 * (promised - rise))) if new.is_finite else 0
            return search._replace(length=self.length * float(np.clip(top, 0.1, 0.5)))
        pairs = self.pairs
        if promised > left:
            pairs = (*pairs[1 - OPTIMIZER.memory :], (step, old.gradient - gradient))
        search = search._replace(point=new, pairs=pairs, length=1.0)
        # An exponential wall may be 1e300 high, and Newton's steps cut it by a constant factor.
        if left > 0 and rise > max(-old.logp / 2, 100):
            return search._replace(step=2 * step, is_bold=True)
        length = (
            self.length * OPTIMIZER.lengthening if left > OPTIMIZER.flattening * promised else 1.0
        )
        return search._replace(step=_newton_step(gradient, self.axes, pairs), length=length)


class Outcome(NamedTuple):
    """This is where a search has ended, and whether that is a mode or at least high enough."""

    point: Point
    has_arrived: bool
    steps: int


def maximize[Y](evaluate: Evaluate[Y], start: Point, limits: Limits) -> Generator[Y, None, Outcome]:
    """Climb to a mode, from a point whose density and gradient are finite."""
    size, generator = len(start.position), np.random.default_rng(0)
    search = Search.at(start, np.ones(size))
    best, steps, idle = start, OPTIMIZER.first_round, 0
    is_resting = is_nudged = False

    def is_done(search: Search) -> bool:
        return search.point.logp > limits.height or search.tried >= limits.steps

    while size and not is_done(search):
        if 20 * size <= limits.steps and (
            is_resting or steps > 2 * size + 4 * OPTIMIZER.first_round
        ):
            square = np.diag(search.axes) if search.axes.ndim == 1 else search.axes
            axes, is_settled, _ = yield from hessian(evaluate, search.point, square)
        else:
            scales = search.axes if search.axes.ndim == 1 else np.linalg.norm(search.axes, axis=0)
            axes = yield from diagonal_scales(evaluate, search.point, scales, generator)
            is_settled = False
        begun = Search.at(search.point, axes, search.tried)
        (search,) = yield from climb(evaluate, [begun], steps, 1e-6 * limits.rise, is_done)
        is_resting, steps = (
            search.tried - begun.tried < steps,
            min(2 * steps, OPTIMIZER.longest_round),
        )
        if search.point.logp - best.logp > max(limits.rise, best.rounding):
            best, idle = search.point, 0
        elif not is_done(search) and (
            is_settled or (idle := idle + 1) == OPTIMIZER.most_idle_rounds
        ):
            if best is start and search.expected_rise > 1 and not is_nudged:
                # A gradient can mislead at a round number: PyMC's of a Beta's shape does at 1.
                is_nudged, idle = True, 0
                beside = start.position + OPTIMIZER.nudge * generator.normal(size=size) * (
                    1 + abs(start.position)
                )
                (logp,), (gradient,) = yield from evaluate(beside[None])
                nudged = start._replace(position=beside, logp=float(logp), gradient=gradient)
                search = Search.at(nudged if nudged.is_finite else start, axes, search.tried)
                continue
            # Along a direction that is flat, a round may have wandered far for nothing.
            point = search.point if is_settled else best
            return Outcome(point, not search.expected_rise > 1, search.tried)
    return Outcome(search.point, not size or search.point.logp > limits.height, search.tried)


def climb[Y](
    evaluate: Evaluate[Y],
    searches: list[Search],
    steps: int,
    tolerance: float,
    is_done: Callable[[Search], bool] = lambda _: False,
) -> Generator[Y, None, list[Search]]:
    """Advance several searches together, each until it expects to rise by less than `tolerance`."""
    searches = list(searches)
    for _ in range(steps):
        going = [
            i
            for i, search in enumerate(searches)
            if search.expected_rise > tolerance and not (search.is_lost or is_done(search))
        ]
        if not going:
            break
        found = yield from evaluate(np.array([searches[i].proposal for i in going]))
        for i, logp, gradient in zip(going, *found, strict=True):
            searches[i] = searches[i].observe(float(logp), np.asarray(gradient, float))
    return searches


def maximize_directly(
    density: Callable[[np.ndarray], tuple[float, np.ndarray]],
    position: np.ndarray,
    limits: Limits,
    is_double: bool = True,
) -> Outcome:
    """Run `maximize` on a plain function, which gives the log density and its gradient."""

    def evaluate(positions: np.ndarray) -> Generator[None, None, tuple[np.ndarray, np.ndarray]]:
        yield
        logps, gradients = zip(*map(density, positions), strict=True)
        return np.array(logps), np.array(gradients)

    steps = maximize(evaluate, Point(position, *density(position), is_double), limits)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


@np.errstate(all="ignore")
def _newton_step(
    gradient: np.ndarray, axes: np.ndarray, pairs: tuple[tuple[np.ndarray, np.ndarray], ...]
) -> np.ndarray:
    """Multiply the gradient by the estimate of the covariance, by the two-loop recursion."""

    def guess(vector: np.ndarray) -> np.ndarray:
        return axes * (axes * vector) if axes.ndim == 1 else (axes @ vector) @ axes

    shares = []
    for step, fall in reversed(pairs):
        shares.append(step @ gradient / (step @ fall))
        gradient = gradient - shares[-1] * fall
    result = guess(gradient)
    if pairs:
        step, fall = pairs[-1]
        unit = fall / (step @ fall)
        result /= fall @ guess(unit)
    for (step, fall), share in zip(pairs, reversed(shares), strict=True):
        result += (share - fall @ result / (step @ fall)) * step
    return result
