"""Programs for Apple's GPUs: audited against the plugin's profile, and run on the CPU."""

import re

import jax
import jax.extend.mlir as xm
import numpy as np
import pymc as pm
import pytest
from jax.interpreters.mlir import make_ir_context

import leapjet as lj
from benchmarks import apple as report
from benchmarks import models as speed
from leapjet.audit import apple
from leapjet.backend.precision import Precision, resolve_precision
from tests import programs
from tests.fitting import assert_mean, assert_normal, exact_means, fit, shared_grouped
from tests.models import core

APPLE = Precision("float32", "mps")
CASES = core.CASES | speed.CASES
COUNTED = re.compile(
    r"cond \{\s*(?:%\S+ = stablehlo.constant.*\s*)?"
    r"(%\S+) = stablehlo.compare\s+LT, %iterArg\S*, %\S+,\s+SIGNED : \(tensor<i32>.*\s*"
    r"stablehlo.return \1 "
)


def scatter_indices(operation):
    if operation.name == "stablehlo.scatter":
        yield operation.operands[len(operation.results)]
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield from scatter_indices(inner.operation)


def is_clamped(value):
    """Whether it comes from a clamp, through operations that only rearrange it."""
    name = getattr(getattr(value.owner, "operation", None), "name", "").removeprefix("stablehlo.")
    if name in ("broadcast_in_dim", "reshape", "convert", "transpose", "concatenate"):
        return all(map(is_clamped, value.owner.operands))
    return name in ("clamp", "iota", "constant")


@pytest.mark.parametrize("mode", ["clip", "promise_in_bounds"])
def test_the_audit_follows_the_indices_of_a_scatter(mode):
    def write(x, i):
        return x.at[i].add(jax.lax.clamp(0.0, x[:2], 1.0), mode=mode)

    lowered = jax.jit(write).lower(np.ones(5, np.float32), np.arange(2))
    module = lowered.compiler_ir()
    assert [*map(is_clamped, scatter_indices(module.operation))] == [mode == "clip"]


@pytest.mark.skipif(not jax.__version__.startswith("0.11."), reason="jax-mps needs jax 0.11")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_every_program_keeps_to_the_profile(name):
    texts, profile = programs.texts(CASES[name](), "float32", "mps"), apple.profile()
    assert {"density", "sampler", "prior_predictive"} <= texts.keys()
    for text in texts.values():
        # As the plugin receives it.
        artifact = xm.serialize_portable_artifact(text, "1.16.0")
        module = xm.deserialize_portable_artifact(artifact, make_ir_context())
        generic = module.operation.get_asm(print_generic_op_form=True)
        assert set(re.findall(r'"(\w+\.\w+)"\(', generic)) <= {"builtin.module", *profile["ops"]}
        assert set(re.findall(r'call_target_name = "([^"]+)', generic)) <= {
            *profile["custom_calls"]
        }
        dtypes = re.findall(r"tensor<(?:\d+x)*(complex<\w+>|\w+)>", generic)
        assert set(dtypes) <= set(profile["dtypes"])
        assert not apple.outside_profile(text)
        assert len(COUNTED.findall(text)) == text.count("stablehlo.while")
        assert "stablehlo.case" not in text
        assert all(map(is_clamped, scatter_indices(module.operation)))


def test_what_the_plugin_lacks_is_found():
    with jax.enable_x64(True):
        text = jax.jit(jax.numpy.linalg.cholesky).lower(np.eye(3)).as_text()
    assert {"f64", "lapack_dpotrf_ffi"} <= apple.outside_profile(text)


def test_auto_is_float32_and_nothing_else_will_do():
    assert resolve_precision("auto", "mps") == APPLE
    with pytest.raises(lj.LeapjetError, match=r"Apple's GPUs lack.*device='cpu'"):
        resolve_precision("mixed", "mps")
    with pytest.raises(lj.LeapjetError, match="no device 'mps'"):
        fit(shared_grouped(), device="mps")


def test_the_programs_recover_a_known_posterior():
    result = fit(shared_grouped(), None, precision=APPLE)
    assert result.posterior.sizes["chain"] == 16
    assert_normal(result.posterior["mean"], *exact_means(shared_grouped()))
    assert_mean(result.posterior["width"], 2.5)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in CASES if name != "logistic_large"])
def test_the_programs_agree_with_float64(name):
    model = CASES[name]()
    single, double = fit(model, 250, chains=4, precision=APPLE), fit(model, 500, random_seed=2)
    assert report.largest_z(single, double, name) < 5


def test_counted_rejection_loops_give_the_same_draws():
    with pm.Model():
        pm.Gamma("time", [0.01, 0.7, 40], 1)
        pm.Poisson("count", [3, 50, 1e6])
        counted, lanes = (
            lj.sample_prior_predictive(300, random_seed=1, precision=precision).prior
            for precision in (APPLE, "float32")
        )
    np.testing.assert_allclose(counted["time"], lanes["time"], rtol=1e-4, atol=1e-30)
    np.testing.assert_array_equal(counted["count"], lanes["count"])
