"""Variables that another package's step method claims are refused by name."""

import pymc as pm
import pytest
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import Competence

import leapjet as lj
from tests.oracle import target_of


@pytest.fixture
def register():
    before = list(STEP_METHODS)

    def add(level):
        class Trees(pm.Metropolis):
            @staticmethod
            def competence(var):
                return level if var.name == "forest" else Competence.INCOMPATIBLE

        STEP_METHODS.append(Trees)

    yield add
    STEP_METHODS[:] = before


def test_only_a_better_method_than_pymcs_own_is_a_reason_to_refuse(register):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("forest"), observed=1.0)
    register(Competence.COMPATIBLE)
    assert target_of(model).coordinates.names == ("forest",)
    register(Competence.IDEAL)
    for call in (lj.posterior, lambda model: lj.compile(model).sample(0), target_of):
        with pytest.raises(lj.LeapjetError, match=r"'forest' belongs to .*Trees.*pm\.sample"):
            call(model)
    assert "'forest'" in lj.check(model).problems[0]
