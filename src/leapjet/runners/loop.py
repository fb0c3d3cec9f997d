"""The run loop. It advances the chains of one fit or of several, and yields their draws."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, nullcontext

from leapjet.config import SampleConfig
from leapjet.errors import LeapjetError
from leapjet.inference.blocks import DrawBlock
from leapjet.inference.checkpoint import Checkpoint
from leapjet.inference.warmup.parameters import WarmStart
from leapjet.lowering.fused.helpers import helping
from leapjet.runners.blas import blas_threads
from leapjet.runners.drivers import Driver, Segment, Threaded, Vectorised
from leapjet.runners.external import External
from leapjet.runners.mixed import Mixed, may_mix
from leapjet.runners.nuts import Nuts
from leapjet.runners.run import Run
from leapjet.target.target import Target


def run_chains(
    target: Target, start: Checkpoint | WarmStart | None, config: SampleConfig
) -> Generator[DrawBlock]:
    """Find starts, warm up and sample, and yield a block several times a second.

    Chains on threads run on while the caller deals with a block. Closing the iterator stops them.
    """
    run = new_run(target, start, config)
    helpers = helping(config.helpers) if target.code.loops else nullcontext()
    with helpers, closing(run_together([run], driver_for(run))) as blocks:
        for _, block in blocks:
            if isinstance(block, LeapjetError):
                raise block
            yield block


def new_run(target: Target, start: Checkpoint | WarmStart | None, config: SampleConfig) -> Run:
    """Prepare the run of the engine that `config` names."""
    if config.engine != "leapjet":
        return Run(target, config, External(target, config))
    nuts = Nuts(target, config, start)
    has_mixed = nuts.resumed and nuts.resumed.warmup.parameters.normal
    mixes = has_mixed or may_mix(target, config)
    return Run(target, config, Mixed(nuts, target, config) if mixes else nuts)


def driver_for(run: Run) -> Driver:
    """Choose the driver for a run on its own."""
    kind = Vectorised if run.config.vectorised else Threaded
    return kind(run.kernel, run.target, run.config)


def run_together(
    runs: Sequence[Run], driver: Driver
) -> Generator[tuple[int, DrawBlock | LeapjetError]]:
    """Take each run a segment at a time, and yield its number with each of its blocks.

    A run that fails yields its error instead, and the others go on.
    """
    plans = {number: run.plan() for number, run in enumerate(runs)}
    with blas_threads(runs[0].config.blas_threads):
        while True:
            segments = {}
            for number, plan in plans.items():
                if segment := (yield from _up_to_a_segment(number, plan)):
                    segments[number] = segment
            if not segments:
                return
            with closing(driver.advance(segments)) as ticks:
                for _ in ticks:
                    for number in segments:
                        yield number, runs[number].latest_block()


def _up_to_a_segment(
    number: int, plan: Iterator[DrawBlock | Segment]
) -> Generator[tuple[int, DrawBlock | LeapjetError], None, Segment | None]:
    try:
        for step in plan:
            if isinstance(step, Segment):
                return step
            yield number, step
    except LeapjetError as error:
        yield number, error
    return None
