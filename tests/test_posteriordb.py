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
def test_the_reference_posterior_is_recovered_at_default_settings(name):
    verdict = accuracy.judge(fit(posteriordb.cases()[name](), None), name)
    assert verdict.passes, verdict
