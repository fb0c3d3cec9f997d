"""One case of each kind of wrong answer, hang or loss that could come without an error."""

import pytest

from tests.models import faults, numerics, runs, shortcuts, symptoms

CHECKS = faults.CHECKS | shortcuts.CHECKS | runs.CHECKS | numerics.CHECKS | symptoms.CHECKS
# Quicker tests of the same code run by default.
SLOW = {
    "an_ode_on_parallel_chains",
    "a_heavy_mode_is_not_abandoned",
    "a_group_of_one_row_under_outliers",
    "a_fit_in_a_forked_child",
}


@pytest.mark.filterwarnings("ignore:.*calls back to the host")
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * (name in SLOW)) for name in CHECKS],
)
@pytest.mark.quick_every(2)
def test_the_answer_is_right_or_the_cause_is_named(name):
    CHECKS[name]()
