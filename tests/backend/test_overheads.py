"""The settings that make work on graphs cheaper last no longer than that work."""

import gc
from contextlib import ExitStack

import pymc as pm
import pytensor
import pytest

import leapjet as lj
from leapjet.backend.overheads import fewer_overheads
from tests.oracle import target_of


def settings():
    return gc.get_threshold(), gc.isenabled(), pytensor.config.traceback__limit


def test_users_may_leave_in_the_order_in_which_they_came():
    before, first, second = settings(), ExitStack(), ExitStack()
    first.enter_context(fewer_overheads())
    second.enter_context(fewer_overheads())
    first.close()
    during = settings()
    second.close()
    assert during != before == settings()


def test_a_model_that_is_refused_leaves_the_settings_as_they_were():
    before = settings()
    with pm.Model() as model:
        pm.Normal("x")
        pm.Potential("noise", pm.Normal.dist())
    with pytest.raises(lj.LeapjetError):
        target_of(model)
    assert settings() == before


def test_a_collector_that_is_off_stays_off():
    before = gc.get_threshold()
    gc.set_threshold(0)
    try:
        with fewer_overheads():
            assert gc.get_threshold()[0] == 0
    finally:
        gc.set_threshold(*before)
