"""Runs of one program on different data sets, as one `vmap`.

Each run keeps its own thread and its own warm-up. They meet whenever they want to advance.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from leapjet.inference.chain import Chain, Record, Settings
from leapjet.runners.drivers import Driver, Problem, Sink, Vectorised


def _stacked[T](trees: Sequence[T]) -> T:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


class _Stack(Vectorised):
    """Its chains are those of the first data set, then those of the second, and so on."""

    def __init__(self, problems: Sequence[Problem], chains: Sequence[Chain]) -> None:
        self._sets = len(problems)
        arguments = _stacked([problem.arguments for problem in problems])
        super().__init__(replace(problems[0], arguments=arguments), chains)

    def _shared(self, settings: Sequence[Settings]) -> Settings:
        each, shared = len(settings) // self._sets, super()._shared
        return _stacked([shared(settings[i : i + each]) for i in range(0, len(settings), each)])

    def _function(self) -> Callable[..., Any]:
        many, sets = jax.vmap(super()._function(), (0, 0, 0, None)), self._sets

        def advance(arguments: Any, chains: Chain, settings: Settings, steps: Any) -> Any:
            split = jax.tree.map(lambda a: a.reshape(sets, len(a) // sets, *a.shape[1:]), chains)
            results = many(arguments, split, settings, steps)
            return jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), results)

        return advance


@dataclass
class _Wish:
    member: Driver
    settings: Sequence[Settings]
    sink: Sink
    tick: Callable[[], None]
    granted: bool = False
    error: BaseException | None = None


class Together:
    def __init__(self, problems: Sequence[Problem], room: int) -> None:
        """The program is made for `room` data sets, so that fewer compile nothing."""
        self._problems = [*problems, *[problems[0]] * (room - len(problems))]
        self._present = len(problems)
        self._wishes: dict[int, _Wish] = {}
        self._stack: _Stack | None = None
        self._changed = threading.Condition()

    def driver(self, seat: int, problem: Problem, chains: Sequence[Chain]) -> Driver:
        return _Member(problem, chains, self, seat)

    def leave(self) -> None:
        """Every run calls this once, however it ends."""
        with self._changed:
            self._present -= 1
            self._changed.notify_all()

    def compile(self, chains: Sequence[Chain], settings: Sequence[Settings]) -> None:
        with self._changed:
            if self._stack is None:
                stack = _Stack(self._problems, list(chains) * len(self._problems))
                stack.compile(list(settings) * len(self._problems))
                self._stack = stack

    def wait_for(self, seat: int, wish: _Wish) -> None:
        with self._changed:
            self._wishes[seat] = wish
            self._changed.wait_for(lambda: wish.granted or len(self._wishes) == self._present)
            if not wish.granted:
                wishes, self._wishes, error = self._wishes, {}, None
                try:
                    self._advance(wishes)
                except BaseException as raised:
                    error = raised
                for each in wishes.values():
                    each.granted, each.error = True, error
                self._changed.notify_all()
        if wish.error:
            raise wish.error

    def _advance(self, wishes: dict[int, _Wish]) -> None:
        stack, example = self._stack, next(iter(wishes.values()))
        assert stack is not None
        count = len(example.settings)
        settings = [s._replace(until=np.int32(0)) for s in example.settings] * len(self._problems)
        for seat, wish in wishes.items():
            rows = slice(seat * count, (seat + 1) * count)
            stack.chains[rows], settings[rows] = wish.member.chains, wish.settings

        def sink(number: int, record: Record) -> None:
            wishes[number // count].sink(number % count, record)

        def tick() -> None:
            for wish in wishes.values():
                wish.tick()

        stack.advance(settings, sink, tick)
        for seat, wish in wishes.items():
            wish.member.chains = stack.chains[seat * count : (seat + 1) * count]


class _Member(Driver):
    def __init__(
        self, problem: Problem, chains: Sequence[Chain], together: Together, seat: int
    ) -> None:
        super().__init__(problem, chains)
        self._together, self._seat = together, seat

    def compile(self, settings: Sequence[Settings]) -> None:
        self._together.compile(self.chains, settings)

    def advance(self, settings: Sequence[Settings], sink: Sink, tick: Callable[[], None]) -> None:
        self._together.wait_for(self._seat, _Wish(self, settings, sink, tick))
