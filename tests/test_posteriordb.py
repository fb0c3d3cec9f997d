import arviz as az
import pytest

from benchmarks import accuracy, posteriordb
from tests.fitting import fit

QUICK = ("eight_schools", "earnings", "diamonds", "garch")
LONG_TAILED = "mcycle_gp-accel_gp"
ABSENT = pytest.mark.skipif(not posteriordb.cases(), reason="../shared/posteriordb is absent")
CASES = [
    pytest.param(name, marks=[] if name.startswith(QUICK) else [pytest.mark.exhaustive])
    for name in posteriordb.cases()
    if name != LONG_TAILED
] or [pytest.param("", marks=ABSENT)]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_every(3)
def test_the_reference_posterior_is_recovered_at_default_settings(name):
    verdict = accuracy.judge(fit(posteriordb.cases()[name](), None), name)
    assert verdict.passes, verdict


@ABSENT
@pytest.mark.exhaustive
def test_a_fit_that_lingers_in_a_long_tail_warns_and_a_longer_one_is_right(caplog):
    model = posteriordb.cases()[LONG_TAILED]()
    short = fit(model, None, compute_convergence_checks=True)
    verdict = accuracy.judge(short, LONG_TAILED)
    assert verdict.z < 5, verdict
    assert az.ess(short, var_names="lscale_sigma_1")["lscale_sigma_1"] >= 100
    assert verdict.passes or "effective sample size" in caplog.text, verdict
    verdict = accuracy.judge(fit(model, None, target_ess=1000), LONG_TAILED)
    assert verdict.passes, verdict
