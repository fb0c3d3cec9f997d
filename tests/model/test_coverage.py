"""Every model's density and gradient equal those of PyMC's default back end, and it samples."""

import importlib.util
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import leapjet as lj
from tests.fitting import fit
from tests.models import distributions, reports, variants, workflows
from tests.oracle import assert_matches

POSTERIORDB = Path(__file__).parents[3] / "shared" / "posteriordb" / "models.py"

CASES = distributions.CASES | workflows.CASES | reports.CASES | variants.CASES
# The only models that may call back to Python, and the Op that the warning must name.
PYTHON_OPS = {
    "black_box_op": "LineProfile",
    "python_op_with_symbolic_gradient": "Dawson",
    "python_scalar_op_in_a_scan": "Struve",
}
# Every sixth model, and those with Python code, run by default. The oracle is slow on two.
REPRESENTATIVE = {*list(CASES)[::6], *PYTHON_OPS} - {"censored_counts", "robust_tobit"}


def _marked(names):
    return [
        pytest.param(name, marks=() if name in REPRESENTATIVE else pytest.mark.exhaustive)
        for name in names
    ]


@pytest.mark.parametrize("name", _marked(CASES))
@pytest.mark.quick_every(3)
def test_density_and_gradient_match(name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_matches(CASES[name]())
    called_back = [str(w.message) for w in caught if "calls back" in str(w.message)]
    assert bool(called_back) == (name in PYTHON_OPS)
    assert all(PYTHON_OPS[name] in message for message in called_back)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_it_samples_and_lp_is_the_density_under_a_users_jit_and_vmap(name):
    model = CASES[name]()
    options = {"tune": 10, "chains": 1, "max_treedepth": 3}
    result = fit(model, 4, idata_kwargs={"include_transformed": True}, **options)
    draws = {value.name: result.posterior[value.name].values[0] for value in model.value_vars}
    compiled = lj.compile(model)

    def density(i):
        # A user's `jit` in 32 bits would round the points, if they were its arguments.
        with jax.enable_x64(True):
            point = {name: jax.numpy.asarray(values)[i] for name, values in draws.items()}
        return compiled.logp(point)

    logp = jax.jit(jax.vmap(density))(np.arange(4))
    np.testing.assert_allclose(logp, result.sample_stats["lp"][0], rtol=1e-8, atol=1e-8)


@pytest.mark.exhaustive
@pytest.mark.skipif(not POSTERIORDB.exists(), reason="posteriordb's data is not redistributed")
def test_posteriordb_densities_match():
    spec = importlib.util.spec_from_file_location("posteriordb_models", POSTERIORDB)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for build in module.CASES.values():
        assert_matches(build())
