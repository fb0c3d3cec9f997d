import pytest

from benchmarks import accuracy, posteriordb
from tests.fitting import fit

QUICK = ("eight_schools", "earnings", "diamonds", "garch")
CASES = [
    pytest.param(name, marks=[] if name.startswith(QUICK) else [pytest.mark.exhaustive])
    for name in posteriordb.cases()
] or [pytest.param("", marks=pytest.mark.skip("../shared/posteriordb is absent"))]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_every(3)
def test_the_reference_posterior_is_recovered_at_default_settings(name, caplog):
    model = posteriordb.cases()[name]()
    verdict = accuracy.judge(fit(model, None, compute_convergence_checks=True), name)
    # A chain can linger in this one's long tail, and the bound on the spread ignores Monte Carlo
    # error. The fit must then say that it is short, and a longer one must pass.
    if name == "mcycle_gp-accel_gp" and not verdict.passes:
        assert verdict.z < 5 and verdict.ess >= 100, verdict
        assert "effective sample size" in caplog.text
        verdict = accuracy.judge(fit(model, None, target_ess=1000), name)
    assert verdict.passes, verdict
