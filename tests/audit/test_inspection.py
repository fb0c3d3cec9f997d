import numpy as np
import pymc as pm
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest

import leapjet as lj
from leapjet.lowering.rules.scalars import FUNCTIONS
from tests.fitting import grouped
from tests.model.test_coverage import CASES
from tests.oracle import without_compilers
from tests.target.test_precision import latent_process, timestamps


def check(model, **options):
    with without_compilers():
        return lj.check(model, **options)


def only_problem(report):
    (problem,) = report.problems
    return problem


@pytest.mark.parametrize(
    ("platform", "precision"), [(None, "float64"), ("gpu", "float64"), ("mps", "float32")]
)
def test_a_sound_model_is_ok_and_its_programs_are_given(platform, precision):
    report = check(grouped(), platform=platform)
    assert report.ok and report.problems == [] and report.precision == precision
    assert str(report).startswith("OK") and "agree with" in str(report)
    forward = {"prior_predictive", "posterior_predictive", "log_likelihood"}
    assert report.programs.keys() == {"density", "sampler", "constrain", *forward}
    assert all(("f64" in text) == (precision == "float64") for text in report.programs.values())


@pytest.mark.parametrize("platform", ["cpu", "mps"])
def test_python_code_is_slow_on_a_cpu_and_impossible_on_a_mac(platform):
    report = check(CASES["black_box_op"](), platform=platform)
    problem = only_problem(report)
    assert problem.kind == "callback" and report.ok == (platform == "cpu")
    assert "LineProfile" in problem and "PyTensor operations" in problem
    assert "the model uses" not in problem


def test_an_operation_that_apple_lacks_is_traced_to_its_variable():
    with pm.Model() as model:
        matrix = pm.Normal("matrix", shape=(2, 2))
        pm.Deterministic("radius", abs(pt.linalg.eig(matrix)[0]).max())
    assert check(model, platform="mps").ok  # A fit computes its Deterministics on the CPU.
    with pm.Model() as model:
        pm.Potential(
            "radius", abs(pt.linalg.eig(pm.Bernoulli("matrix", 0.5, shape=(2, 2)))[0]).max()
        )
    problem = only_problem(check(model, platform="mps"))
    assert problem.kind == "unsupported" and problem.startswith("'radius' needs eig")


@pytest.mark.parametrize(("build", "name"), [(timestamps, "'when'"), (latent_process, "'y'")])
@pytest.mark.quick_every(2)
def test_loss_of_precision_is_named(build, name):
    report = check(build(), precision="float32")
    problem = only_problem(report)
    assert not report.ok and problem.kind == "precision" and name in problem
    assert "sampler" in report.programs


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"site_of_row": np.arange(12)}, "'site_of_row' holds index 3"),
        ({"seen": [np.nan] * 12}, "'seen'"),
    ],
)
def test_a_fault_in_the_data_is_reported_and_not_raised(change, words):
    model = grouped()
    pm.set_data(change, model)
    problem = only_problem(check(model))
    assert problem.kind == "data" and words in problem


def test_a_disagreement_with_pymc_is_found(monkeypatch):
    monkeypatch.setitem(FUNCTIONS, ps.Cos, FUNCTIONS[ps.Sin])
    with pm.Model() as model:
        pm.Normal("other")
        pm.Potential("wave", pt.sin(pm.Normal("phase")))
    problem = only_problem(check(model))
    assert problem.kind == "disagreement" and "gradient in 'phase' differs" in problem


def test_names_stay_text_in_a_notebook():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") * pm.Data("<img src=x>", [np.inf]), observed=[1.0])
    report = check(model)
    assert "&lt;img src=x&gt;" in report._repr_html_() and "<img" not in report._repr_html_()


def test_a_model_in_float32_agrees_to_its_own_precision():
    with pytensor.config.change_flags(floatX="float32"):
        assert check(grouped()).ok


def test_bad_arguments_are_raised():
    with pytest.raises(lj.LeapjetError, match=r"platform='metal'.*'mps'"):
        lj.check(grouped(), platform="metal")
