"""Multinomial NUTS as the papers give it, by recursion, in NumPy, with a dense metric."""

from typing import NamedTuple

import numpy as np

from leapjet.options.warmup import REFINEMENT


class Point(NamedTuple):
    position: np.ndarray
    momentum: np.ndarray
    logp: float
    gradient: np.ndarray

    @property
    def energy(self):
        return self.momentum @ self.momentum / 2 - self.logp


def turns(points):
    total = sum(point.momentum for point in points)
    return not (total @ points[0].momentum > 0 and total @ points[-1].momentum > 0)


def joined_turn(left, right):
    return turns(left + right) or turns(left + right[:1]) or turns(left[-1:] + right)


def transition(density, root, position, momentum, step, depth_limit, chances, halvings=0):
    """`root @ root.T` is the inverse mass. `chances(n)` gives the random numbers of point `n`."""
    start = Point(position, momentum, *density(position))
    made, acceptances, gradients, diverged = [], [], 0, False

    def leapfrog(point, step):
        nonlocal gradients
        gradients += 1
        halfway = point.momentum + step / 2 * root.T @ point.gradient
        position = point.position + step * root @ halfway
        logp, gradient = density(position)
        return Point(position, halfway + step / 2 * root.T @ gradient, logp, gradient)

    def trial(origin, step, level):
        """The end of a step in `2**level` parts, and whether the rule stops at that level."""
        point, error = origin, 0
        for taken in range(2**level):
            point, was_calm = leapfrog(point, step / 2**level), error <= REFINEMENT.tolerance
            error = abs(point.energy - origin.energy)
            if not np.isfinite(error):
                return point, was_calm and taken >= 2
        return point, error <= REFINEMENT.tolerance

    def refined(origin, step):
        """The end of a step, its level, and whether the rule retraces it."""
        for level in range(halvings + 1):
            end, stops = trial(origin, step, level)
            if stops:
                break
        if level == 0:
            return end, 0, True
        is_near = abs(end.energy - origin.energy) <= 1000
        retraces = is_near and not any(trial(end, -step, lower)[1] for lower in range(level))
        return leapfrog(end, 0), level, retraces

    def weight(point):
        error = point.energy - start.energy
        return np.exp(-error) if np.isfinite(error) and error <= 1000 else 0.0

    def build(end, step, height):
        """The points of a subtree in the order made, or None if it is not valid."""
        nonlocal diverged
        if height == 0:
            point, level, retraces = refined(end, step)
            made.append(point)
            acceptances.append(0 if level else min(weight(point), 1))
            error = made[-1].energy - start.energy
            diverged = not np.isfinite(error) or error > 1000
            return None if diverged or not retraces else [made[-1]]
        first = build(end, step, height - 1)
        second = first and build(first[-1], step, height - 1)
        return None if not second or joined_turn(first, second) else first + second

    tree, sample, forwards, stopped = [start], start, True, False
    for depth in range(1, depth_limit + 1):
        old = tree if forwards else tree[::-1]
        new = build(old[-1], step if forwards else -step, depth - 1)
        if new is None:
            stopped = True
            break
        total, proposal = 0.0, new[0]
        for number, point in enumerate(new, len(tree)):
            total += weight(point)
            if total and chances(number)[0] < weight(point) / total:
                proposal = point
        _, between, next_forwards = chances(len(made))
        if between < total / sum(map(weight, tree)):
            sample = proposal
        tree, forwards = old + new if forwards else (old + new)[::-1], next_forwards
        if stopped := joined_turn(old, new):
            break
    return sample.position, {
        "lp": sample.logp,
        "energy": sample.energy,
        "step_size": step,
        "acceptance_rate": np.mean(acceptances),
        "n_steps": gradients,
        "tree_depth": depth,
        "diverging": diverged,
        "reached_max_treedepth": not stopped,
        "energy_error": sample.energy - start.energy,
    }
