import pytest

from benchmarks import accuracy, posteriordb
from tests.fitting import fit

QUICK = ("eight_schools", "earnings", "diamonds", "garch")
ABSENT = pytest.mark.skipif(not posteriordb.cases(), reason="../shared/posteriordb is absent")
CASES = [
    pytest.param(name, marks=[] if name.startswith(QUICK) else [pytest.mark.exhaustive])
    for name in posteriordb.cases()
] or [pytest.param("", marks=ABSENT)]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_every(3)
def test_the_reference_posterior_is_recovered_at_default_settings(name):
    verdict = accuracy.judge(fit(posteriordb.cases()[name](), None), name)
    assert verdict.passes, verdict


@ABSENT
@pytest.mark.exhaustive
def test_a_long_tail_is_right_in_a_run_to_a_target_ess():
    name = "mcycle_gp-accel_gp"
    verdict = accuracy.judge(fit(posteriordb.cases()[name](), None, target_ess=1000), name)
    assert verdict.passes, verdict
