"""Programs for NVIDIA's GPUs: read as they are lowered for CUDA, and run on the CPU."""

import re
from functools import cache

import jax
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from benchmarks import large_models
from benchmarks import models as speed
from leapjet.audit import programs as audited
from leapjet.backend import executables
from leapjet.backend.precision import Precision
from leapjet.backend.upstream.jax import GPU_OPTIONS
from leapjet.config import SampleConfig
from leapjet.inference.chain import STEPS_PER_ROUND
from leapjet.lowering.random import rejection
from leapjet.lowering.random.gamma import gamma
from leapjet.lowering.random.stream import Stream
from tests.fitting import shared_grouped
from tests.models import core, hard
from tests.oracle import points, reference, target_of

CUDA = Precision("float64", "gpu")
CASES = core.CASES | speed.CASES | hard.CASES | large_models.CASES
QUICK = "hierarchical"
FIXED_LENGTH = re.compile(
    r"cond \{\s*(%\S+) = stablehlo.constant dense<(\d+)>.*\s*"
    r"(%\S+) = stablehlo.compare\s+LT, %iterArg\S*, \1,.*\s*stablehlo.return \3 "
)


def sampler(target, platform):
    config = SampleConfig.from_arguments(device="cpu", precision=CUDA)
    return audited.of_fit(target, config)["sampler"](platform)


def for_cuda(model):
    return target_of(model, device="cpu", precision=CUDA)


def fixed_lengths(text):
    return [int(length) for _, length, _ in FIXED_LENGTH.findall(text)]


def open_loops(text):
    """Count the loops that XLA cannot count, at each turn of which a GPU waits for the host."""
    return text.count("stablehlo.while") - len(fixed_lengths(text))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [name if name == QUICK else pytest.param(name, marks=pytest.mark.exhaustive) for name in CASES],
)
def test_only_the_loop_over_rounds_waits_for_the_host(name):
    target = for_cuda(CASES[name]())
    text = sampler(target, "cuda").as_text()
    assert STEPS_PER_ROUND in fixed_lengths(text)
    assert open_loops(text) == 1
    assert "stablehlo.case" not in text
    if name == QUICK:
        assert all("unique_indices = true" in s for s in re.findall('"stablehlo.scatter".*', text))


def test_xla_knows_the_length_of_the_compiled_loop_over_steps():
    lowered = sampler(for_cuda(shared_grouped()), "cpu")
    with CUDA.scope():
        text = executables.executable(lowered, jax.devices("cpu")[0]).as_text()
    # The outer loop is named .../while, and the one within its body .../while/body/.../while.
    loops = [line for line in text.splitlines() if " while(" in line]
    (steps,) = [
        line for line in loops if re.search(r'op_name="[^"]*"', line)[0].count("while") == 2
    ]
    assert f'"known_trip_count":{{"n":"{STEPS_PER_ROUND}"}}' in steps


def test_each_program_for_a_gpu_and_no_other_gets_the_deterministic_options():
    assert executables.options_for("gpu", {"xla_cpu_prefer_vector_width": 512}) == GPU_OPTIONS
    assert not GPU_OPTIONS.keys() & {
        *executables.options_for("cpu"),
        *executables.options_for("mps"),
    }


def assert_equals_pymc(model, target):
    for point in points(model, 2):
        logp, gradient = target.logdensity_and_grad(*target.coordinates.from_model(point))
        exact, slopes = reference(model)(point)
        np.testing.assert_allclose(logp, exact, rtol=1e-9)
        for found, slope in zip(
            target.coordinates.to_model(gradient, ()), slopes.values(), strict=True
        ):
            np.testing.assert_allclose(found, slope, rtol=1e-7, atol=1e-9)


def test_a_gradient_by_group_has_no_scatter_and_new_groups_need_no_new_program():
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        rate = pm.Normal("level", shape=40)[pm.Data("group", rng.integers(40, size=3000))]
        pm.Poisson("y", pt.exp(rate), observed=rng.poisson(2, 3000))
    first = for_cuda(model)
    assert "scatter" not in first.lowered("cuda").as_text()
    assert_equals_pymc(model, first)
    pm.set_data({"group": np.r_[np.full(2990, 7), np.arange(10)]}, model)
    second = for_cuda(model)
    assert second.bound.trace is first.bound.trace
    assert_equals_pymc(model, second)


@cache
def stationary(size):
    pull = np.random.default_rng(0).normal(size=(size, size)) / (3 * np.sqrt(size))
    with pm.Model() as model:
        drift = pull - pt.diag(pm.LogNormal("decay", shape=size))
        covariance = pt.linalg.solve_continuous_lyapunov(drift, -np.eye(size))
        pm.Potential("fit", -((covariance - np.eye(size)) ** 2).sum())
    return model


def test_a_lyapunov_equation_makes_no_array_larger_than_a_few_of_its_matrices():
    text = for_cuda(stationary(60)).lowered("cuda").as_text()
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", text))
    assert max(np.prod([*map(int, shape[:-1].split("x"))]) for shape in shapes) <= 2 * 60**2
    assert "lapack" not in text and "callback" not in text


@pytest.mark.exhaustive
def test_a_lyapunov_equation_has_pymcs_density_and_gradient():
    assert_equals_pymc(stationary(13), for_cuda(stationary(13)))


def gamma_rows(keys):
    shapes = np.geomspace(0.2, 50, 10_000, dtype=np.float32)
    return jax.vmap(lambda key: gamma(Stream.from_key(key), shapes.shape, shapes, np.float32(1)))(
        keys
    ), shapes


def test_rejection_on_a_gpu_redraws_whole_arrays_in_rounds():
    keys = jax.random.split(jax.random.key(0), 8)
    text = jax.jit(gamma_rows).trace(keys).lower(lowering_platforms=("cuda",)).as_text()
    assert fixed_lengths(text) == [rejection.ATTEMPTS_PER_ROUND]
    assert open_loops(text) == 1
    assert "scatter" not in text and "gather" not in text


def test_rounds_are_few_and_give_the_draws_of_the_lanes(monkeypatch):
    keys, rounds = jax.random.split(jax.random.key(0), 8), []
    attempts = rejection._attempts

    def counting(*arguments):
        jax.debug.callback(lambda: rounds.append(1))
        return attempts(*arguments)

    expected, _ = jax.jit(lambda keys: gamma_rows(keys))(keys)
    monkeypatch.setattr(rejection, "_attempts", counting)
    monkeypatch.setattr(rejection, "_run_lanes", rejection._run_rounds)
    monkeypatch.setattr(rejection, "_over_all_axes", rejection._over_all_axes.__wrapped__)
    found, shapes = jax.device_get(jax.jit(lambda keys: gamma_rows(keys))(keys))
    jax.effects_barrier()
    assert 1 <= len(rounds) <= 3
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-30)
    assert stats.kstest(stats.gamma.cdf(found, shapes).ravel(), "uniform").pvalue > 1e-3
