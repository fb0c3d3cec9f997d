"""`sample_smc`: the weights of separate modes, and the marginal likelihood."""

import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from pymc.model.core import BaseModel
from pymc.progress_bar import default_progress_theme
from pymc.smc.kernels import IMH, MH
from rich.console import Console
from rich.theme import Theme

from leapjet import arguments
from leapjet.backend import memory
from leapjet.backend.calls import public
from leapjet.backend.devices import DeviceLike
from leapjet.config import SampleConfig
from leapjet.errors import CallError, UnsupportedError, quoted
from leapjet.inference.smc.tempering import Settings
from leapjet.model.data import ModelData
from leapjet.model.forward import population
from leapjet.model.graphs import ModelGraphs, resolve_model
from leapjet.results import positions, smc
from leapjet.results.layout import ResultLayout, plan_result
from leapjet.runners.smc import Run, run_smc
from leapjet.target import guard, rounding
from leapjet.target.build import build_target
from leapjet.target.tempered import Tempered

# Each half of a population takes its metric from the other.
FEWEST_PARTICLES = 4
# A move holds about this many arrays of the size of a run's positions.
WORKING_COPIES = 14


@public
def sample_smc(
    draws: int = 2000,
    kernel: type = IMH,
    *,
    start: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    model: BaseModel | None = None,
    random_seed: Any = None,
    chains: int | None = None,
    cores: int | None = None,
    blas_cores: int | str | None = "auto",
    compute_convergence_checks: bool = True,
    return_inferencedata: bool = True,
    idata_kwargs: Mapping[str, Any] | None = None,
    progressbar: bool = True,
    progressbar_theme: Theme | None = default_progress_theme,
    backend: str | None = None,
    compile_kwargs: Mapping[str, Any] | None = None,
    mp_ctx: Any = None,
    device: DeviceLike = None,
    precision: str = "auto",
    **kernel_kwargs: Any,
) -> xr.DataTree:
    """Draw from the posterior by sequential Monte Carlo (SMC), in place of `pm.sample_smc`.

    Particles begin as draws from the prior. The likelihood, with the Potentials, is raised to a
    power that grows from 0 to 1, while Hamiltonian Monte Carlo moves them. Unlike `sample`, this
    gives separate modes their right weights, and estimates the marginal likelihood.

    Parameters
    ----------
    draws
        The number of particles of each run, which are its draws at the end.
    kernel
        PyMC's `IMH` or `MH`. The moves are Hamiltonian for both.
    start
        Draws from the prior, for a model that cannot make its own: a dict keyed like
        `model.initial_point()`, with a row for each particle, or a list with one for each chain.
        Particles from any other distribution give a wrong marginal likelihood.
    model
        The PyMC model. By default it is that of the enclosing `with` block.
    random_seed
        An integer, a list of integers or a NumPy generator. The same seed gives the same draws
        on the same device and versions.
    chains
        The number of independent runs, 4 by default.
    cores
        The most runs that are made at a time.
    compute_convergence_checks
        Whether to warn if the runs disagree, or if the particles hardly move.
    return_inferencedata
        This must be true, since the result is always a `DataTree`.
    idata_kwargs
        Options for the result, as in `sample`.
    progressbar, progressbar_theme
        Whether to show the progress, and in which `rich` theme.
    blas_cores
        The threads for BLAS, which the chains share. By default each has one. None sets no limit.
    backend, compile_kwargs, mp_ctx
        These are accepted for PyMC's sake, and have no effect.
    device, precision
        Where to compute, and in which precision, as in `sample`.
    **kernel_kwargs
        `threshold`, 0.5 by default, lies between 0 and 1. A higher one gives more stages, and more
        accurate weights and evidence. The last moves end when one lowers the particles'
        correlation with their earlier selves by less than `correlation_threshold`, 0.01.

    Returns
    -------
    xarray.DataTree
        The groups `posterior`, `observed_data` and `constant_data`, and `sample_stats`, with a row
        for each chain and a column for each stage. Its `log_marginal_likelihood` holds each run's
        estimate in the last column, and NaN in the others.

    Raises
    ------
    LeapjetError
        If an argument or the data cannot be used; if a prior is improper, a variable is discrete
        or the density has no gradient; if almost no draw from the prior has a likelihood; if
        the posterior proves improper; or if the precision would give a wrong posterior.

    Examples
    --------
    >>> import pymc as pm, leapjet as lj
    >>> with pm.Model() as model:
    ...     root = pm.Normal("root", 0, 3)
    ...     y = pm.Normal("y", root**2, 0.1, observed=4)
    ...     fit = lj.sample_smc(random_seed=1, progressbar=False)
    >>> round(float((fit.posterior["root"] > 0).mean()), 1)
    0.5
    >>> round(float(fit.sample_stats["log_marginal_likelihood"].mean()))
    -3
    """
    started = time.perf_counter()
    graphs = ModelGraphs(resolve_model(model))
    settings = _settings(kernel, kernel_kwargs)
    config = SampleConfig.from_arguments(
        draws=arguments.count("draws", draws, FEWEST_PARTICLES),
        chains=chains,
        cores=cores,
        blas_cores=blas_cores,
        random_seed=random_seed,
        return_inferencedata=return_inferencedata,
        idata_kwargs=idata_kwargs,
        compile_kwargs=compile_kwargs,
        device=device,
        precision=precision,
        reparameterize=False,
    )
    population.refuse_unsuitable_priors(graphs)
    console = Console(theme=progressbar_theme) if progressbar else None
    layout, runs = guard.guarded(partial(_run, graphs, start, settings, console), config)
    final = np.array([run.positions for run in runs])
    fit = positions.posterior_tree(
        layout, positions.variables_at(layout, positions.as_draws(final))
    )
    attrs = {
        "_n_draws": config.draws,
        **settings._asdict(),
        "_t_sampling": time.perf_counter() - started,
    }
    fit["sample_stats"] = smc.statistics([run.stages for run in runs], attrs)
    messages = [*smc.left_out(graphs, runs[0].outside)]
    if compute_convergence_checks:
        # The particles are safe by now, and Ctrl-C must not cost them.
        with suppress(KeyboardInterrupt):
            messages += smc.doubts(fit, graphs)
    for message in messages:
        warnings.warn(message, stacklevel=3)
    return fit


def _run(
    graphs: ModelGraphs,
    start: Any,
    settings: Settings,
    console: Console | None,
    config: SampleConfig,
) -> tuple[ResultLayout, list[Run]]:
    """Build the prior and the likelihood, make the runs, and check the densities at their ends."""
    data = ModelData()
    # Many particles share each pass over the data, as the chains of a vectorised run do.
    batched = replace(config, vectorised=True)
    prior = build_target(graphs, data, batched, part="prior")
    likelihood = build_target(graphs, data, batched, part="likelihood")
    layout = plan_result(prior, config)
    forms = dict(zip(prior.coordinates.names, prior.coordinates.forms, strict=True))
    given = None
    if start is not None:
        given = population.given_populations(start, forms, config.chains, config.draws)
    shape = config.chains, config.draws
    arrays = {name: (shape + form.shape, form.dtype) for name, form in layout.outputs.forms.items()}
    working = (WORKING_COPIES * config.threads, config.draws, prior.coordinates.size)
    arrays["the particles' working copies"] = working, np.dtype(float)
    memory.refuse_excess(arrays, 0, "Ask for fewer draws, chains or cores.")
    joint = None if config.precision.is_full else build_target(graphs, data, batched)
    if joint:
        rounding.check_before_run(joint)

    tempered = Tempered(prior, likelihood, config.draws)
    with smc.display(console) as show:
        runs = run_smc(tempered, given, config, settings, show)
    final = np.array([run.positions for run in runs])
    densities = np.stack([run.densities for run in runs], axis=1)
    for target, logp in zip((prior, likelihood), densities, strict=True):
        guard.check_at_draws(target, positions.as_draws(final), logp)
    if joint:
        rounding.check_at_draws(joint, positions.as_draws(final.astype(config.precision.real)))
    return layout, runs


def _settings(kernel: Any, given: Mapping[str, Any]) -> Settings:
    if kernel not in (IMH, MH):
        raise UnsupportedError(
            f"leapjet cannot honour kernel={kernel!r}, since it makes its own moves. Leave the "
            "argument out, or use pm.sample_smc."
        )
    if unknown := [name for name in given if name not in Settings._fields]:
        raise CallError(f"sample_smc() has no argument {quoted(unknown)}.")
    return Settings(**{name: arguments.probability(name, value) for name, value in given.items()})
