"""Another library's NUTS on leapjet's density, run in chunks as leapjet's own is."""

import importlib
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.backend import executables
from leapjet.errors import ArgumentError, ModelError, also, quoted
from leapjet.inference.chain import STATISTICS, Record
from leapjet.lowering.boundary import as_threefry
from leapjet.runners.blas import one_blas_thread
from leapjet.runners.drivers import RECORD_ENTRIES, Pace, Problem, on_threads
from leapjet.runners.interface import NoStart, Options, Outcome, Start, Status, in_warm_up, timed

ENGINES = ("numpyro", "blackjax")
# Both libraries adapt in Stan's windows, which are laid out for this length.
TUNE = 1000

_N_STEPS, _DIVERGING, _STEP_SIZE = map(
    list(STATISTICS).index, ("n_steps", "diverging", "step_size")
)


class Kernel(Protocol):
    """One chain of a library's NUTS, with its own warm-up. It is made and used inside a trace."""

    def __init__(self, logp: Callable[[Array], Array], options: Options, tune: int) -> None: ...

    def begin(self, key: Array, position: Array, logp: Array, gradient: Array) -> Any:
        """The first state, without evaluating the density."""

    def step(self, state: Any) -> tuple[Any, Array, dict[str, Array]]:
        """The next state, its position and its `STATISTICS`."""


def runner(engine: str, options: Options, discrete: Sequence[str]) -> Callable[..., "HostedRun"]:
    """What stands in for `Run`, if the engine is installed and can do what is asked."""
    if discrete:
        raise ModelError(
            f"engine={engine!r} samples only continuous unknowns, but the model has the discrete "
            f"{quoted(discrete)}. Use engine='leapjet', or sum them out of the model."
        )
    if options.metric == "low_rank":
        raise ArgumentError(
            f"engine={engine!r} adapts a diagonal metric only. Use metric='diag', or "
            "engine='leapjet'."
        )
    try:
        importlib.import_module(engine)
    except ImportError as error:
        raise also(ImportError)(
            f"engine={engine!r} needs a package that cannot be imported: {error}.\n"
            f'Install it with: pip install "leapjet[{engine}]"'
        ) from None
    return partial(HostedRun, importlib.import_module(f"leapjet.runners.{engine}").Nuts)


class _Programs:
    """The two functions of a run. Their arrays have a leading axis of chains that run together."""

    def __init__(
        self, kernel: type[Kernel], problem: Problem, options: Options, tune: int, capacity: int
    ) -> None:
        self._kind, self._problem, self._options = kernel, problem, options
        self._tune, self._capacity = tune, capacity

    def _kernel(self, arguments: Any) -> Kernel:
        density = self._problem.target(arguments).density
        # Both libraries call `jax.grad`, which must find PyTensor's gradient.
        logp: Any = jax.custom_vjp(lambda position: density(position, ())[0])
        logp.defvjp(
            lambda position: density(position, ())[:2], lambda slope, scale: (scale * slope,)
        )
        return self._kind(logp, self._options, self._tune)

    def _each(self, function: Callable[..., Any], *operands: Any) -> Any:
        if self._options.vectorised:
            return jax.vmap(function)(*operands)
        # Without `vmap`, a branch that is not taken costs nothing.
        results = function(*jax.tree.map(lambda a: a[0], operands))
        return jax.tree.map(lambda a: jnp.asarray(a)[None], results)

    def begin(self, arguments: Any, words: Array, positions: Array) -> tuple[Any, Array]:
        """The states, and whether each can be started from."""

        def one(words: Array, position: Array) -> tuple[Any, Array]:
            logp, gradient = self._problem.target(arguments).density(position, ())[:2]
            usable = jnp.isfinite(jnp.concatenate([position, gradient, logp[None]])).all()
            return self._kernel(arguments).begin(
                as_threefry(words), position, logp, gradient
            ), usable

        return self._each(one, words, positions)

    def advance(self, arguments: Any, states: Any, draws: Array, steps: Array) -> tuple[Any, ...]:
        """Up to `draws` draws, until `steps` leapfrog steps are spent. Rows are (draw, chain)."""
        kernel = self._kernel(arguments)

        def one(state: Any) -> tuple[Any, Array]:
            state, position, statistics = kernel.step(state)
            row = [jnp.asarray(statistics[name], position.dtype) for name in STATISTICS]
            return state, jnp.concatenate([jnp.stack(row), position])

        step = jax.jit(lambda states: self._each(one, states))

        def body(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            states, rows, made, left = carry
            states, row = step(states)
            spent = row[:, _N_STEPS].max().astype(np.int32)
            return states, rows.at[made].set(row), made + 1, left - spent

        form = jax.eval_shape(step, states)[1]
        blank = jnp.zeros((self._capacity, *form.shape), form.dtype)
        start = (states, blank, np.int32(0), steps)
        return lax.while_loop(lambda carry: (carry[2] < draws) & (carry[3] > 0), body, start)


def _record(rows: np.ndarray) -> Record:
    return Record(rows[..., len(STATISTICS) :], None, (), rows[..., : len(STATISTICS)])


class HostedRun:
    """Takes what `Run` takes, and gives the same `Outcome`."""

    def __init__(
        self,
        kernel: type[Kernel],
        problem: Problem,
        options: Options,
        start: Callable[[int, np.random.Generator], Start],
        seed: np.random.SeedSequence,
        report: Callable[[Status], None] = lambda status: None,
    ) -> None:
        self._kernel, self._problem, self._options = kernel, problem, options
        self._start, self._report, chains = start, report, options.chains
        self._generators = [np.random.default_rng(child) for child in seed.spawn(chains)]
        self._words = np.array([g.integers(2**32, size=2) for g in self._generators], np.uint32)
        self._positions = np.array([*map(self._position, range(chains))], problem.precision.real)
        self._tune = TUNE if options.tune is None else options.tune
        together = chains if options.vectorised else 1
        self._groups = [slice(i, i + together) for i in range(0, chains, together)]
        self._paces = [Pace(problem.work * together) for _ in self._groups]
        self._width = len(STATISTICS) + self._positions.shape[1]
        self._capacity = int(np.clip(RECORD_ENTRIES // (self._width * together), 1, 256))
        self._status = Status.at_start(self._tune + options.draws, chains)
        self._seconds: dict[str, float] = {}
        self._timed = partial(timed, self._status, report, self._seconds)

    def _position(self, chain: int) -> np.ndarray:
        return self._start(chain, self._generators[chain]).position

    def finish(self) -> Outcome:
        options, verify, draws = self._options, self._problem.verify, None
        try:
            with self._problem.precision.scope():
                with self._timed("compiling"):
                    self._begin, self._advance = self._compile()
                with one_blas_thread():
                    with self._timed("tuning"):
                        self._states = [*map(self._first_states, self._groups)]
                        warmup = self._blank(self._tune, options.keep_warmup)
                        self._fill(warmup)
                    self._status.divergences[:] = 0
                    with self._timed("sampling"):
                        draws = self._blank(options.draws, positions=True)
                        self._fill(draws)
        except KeyboardInterrupt:
            if draws is None or self._status.draws.min() == self._tune:
                raise in_warm_up() from None
        kept, tuning = _record(draws[:, : self._status.draws.min() - self._tune]), _record(warmup)
        if verify and kept.position.size:
            verify(kept.position, ())
        return Outcome(
            draws=kept,
            warmup=tuning if options.keep_warmup and self._tune else None,
            tuning_steps=self._tune,
            tuning_gradients=int(tuning.statistics[..., _N_STEPS].sum()),
            rank=0,
            seconds=self._seconds,
            interrupted=kept.position.shape[1] < options.draws,
        )

    def _compile(self) -> tuple[Any, Any]:
        problem, options, group = self._problem, self._options, self._groups[0]
        programs = _Programs(self._kernel, problem, options, self._tune, self._capacity)
        operands = (problem.arguments, self._words[group], self._positions[group])
        settings = (options.target_accept, options.max_treedepth, options.vectorised, self._tune)
        key = (self._kernel, problem.device, self._positions[group].shape, *settings)
        if key not in problem.programs:
            begin = executables.lower(programs.begin, operands, problem.device)
            following = (problem.arguments, begin.out_info[0], np.int32(0), np.int32(0))
            advance = executables.lower(programs.advance, following, problem.device)
            problem.programs[key] = tuple(
                executables.executable(lowered, problem.device) for lowered in (begin, advance)
            )
        return problem.programs[key]

    def _first_states(self, group: slice) -> Any:
        """Draw each start again until it is usable."""
        for _ in range(self._options.start_attempts):
            tried = self._positions[group].copy()
            states, usable = self._begin(self._problem.arguments, self._words[group], tried)
            failed = np.flatnonzero(~np.asarray(usable))
            if not failed.size:
                return states
            for chain in group.start + failed:
                self._positions[chain] = self._position(chain)
        raise NoStart(Start(tried[failed[0]]))

    def _blank(self, count: int, positions: bool) -> np.ndarray:
        width = self._width if positions else len(STATISTICS)
        return np.empty((self._options.chains, count, width), self._problem.precision.real)

    def _fill(self, rows: np.ndarray) -> None:
        stop = threading.Event()
        tasks = [partial(self._run, i, rows, stop) for i in range(len(self._groups))]
        on_threads(tasks, self._options.threads, stop, lambda: self._report(self._status))

    def _run(self, number: int, rows: np.ndarray, stop: threading.Event) -> None:
        group, pace, status = self._groups[number], self._paces[number], self._status
        done, (_, count, width) = 0, rows.shape
        with self._problem.precision.scope():
            while done < count and not stop.is_set():
                wanted, started = min(count - done, self._capacity), time.perf_counter()
                self._states[number], new, made, left = self._advance(
                    self._problem.arguments,
                    self._states[number],
                    np.int32(wanted),
                    np.int32(pace.steps),
                )
                new = np.asarray(new)[: int(made)].swapaxes(0, 1)
                if int(left) <= 0:
                    pace.observe(time.perf_counter() - started)
                rows[group, done : done + int(made)] = new[..., :width]
                done += int(made)
                status.draws[group] += int(made)
                status.divergences[group] += new[..., _DIVERGING].sum(axis=1).astype(int)
                status.step_sizes[group] = new[:, -1, _STEP_SIZE]
