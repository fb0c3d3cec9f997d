"""One case of each kind of wrong answer that could come without an error."""

import pytest

from tests.models.faults import CHECKS

# Quicker tests of the same code run by default.
SLOW = {"an_ode_on_parallel_chains", "a_heavy_mode_is_not_abandoned"}


@pytest.mark.filterwarnings("ignore:.*calls back to the host")
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * (name in SLOW)) for name in CHECKS],
)
def test_the_answer_is_right_or_the_cause_is_named(name):
    CHECKS[name]()
