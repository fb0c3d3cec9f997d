"""Runs that could hang, be lost or be misread. Each of CHECKS asserts the right outcome."""

import os
import signal
import subprocess
import sys
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.op import Op

import leapjet as lj

QUIET = {"random_seed": 1, "progressbar": False}
SMALL = {"draws": 200, "chains": 2, "compute_convergence_checks": False, **QUIET}
Y = np.array([1.0, 2.0, 3.0, 4.0])
CHECKS = {}
_FORKED = """
import multiprocessing, os, sys, time, warnings
import leapjet as lj, numpy as np, psutil, pymc as pm
warnings.simplefilter("ignore")

def work(rows):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m"), 1, observed=np.arange(float(rows)))
        try:
            {call}
        except lj.LeapjetError:
            assert rows != 3

work(3)
child = multiprocessing.get_context("fork").Process(target=work, args=(4,))
child.start()
watched, used, idle = psutil.Process(child.pid), -1, 0
while child.is_alive() and idle < 10:
    try:
        now = sum(sum(p.cpu_times()[:2]) for p in [watched, *watched.children(recursive=True)])
    except psutil.Error:
        now = -1
    used, idle = now, idle + 1 if now == used else 0
    child.join(1)
if child.is_alive():
    child.kill()
    sys.exit("the forked child hangs: it used no CPU for 10 s")
sys.exit(child.exitcode)
"""


def check(fn):
    CHECKS[fn.__name__] = fn
    return fn


def _or_refused(call):
    """The result of `call`, or None if leapjet refuses it."""
    try:
        result = call()
    except lj.LeapjetError:
        return None
    return None if isinstance(result, lj.LeapjetError) else result


def _ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@contextmanager
def _usual_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        signal.signal(signal.SIGINT, before)


def _interrupting(when):
    """An identity Op with a gradient, which sends one Ctrl-C once `when(value)` holds."""
    sent = []

    class Identity(Op):
        itypes = otypes = (pt.dscalar,)

        def perform(self, node, inputs, outputs):
            if not sent and when(inputs[0]):
                sent.append(True)
                _ctrl_c()
            outputs[0][0] = np.array(inputs[0])

        def pullback(self, inputs, outputs, cotangents):
            return cotangents

    return Identity(), sent


def _assert_ends_after_fork(call):
    code = _FORKED.format(call=call)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-300:]


@check
def a_fit_in_a_forked_child():
    """After a fit in the parent, a fit in a forked child ends or is refused, and never hangs."""
    _assert_ends_after_fork(
        "lj.sample(50, chains=2, progressbar=False, compute_convergence_checks=False)"
    )


@check
def ctrl_c_in_warm_up_is_no_exception():
    """Ctrl-C in the warm-up passes through `except Exception`, and so stops a loop of fits."""
    calls = iter(range(10**9))
    op, sent = _interrupting(lambda _: next(calls) == 60)
    with pm.Model(), _usual_ctrl_c():
        pm.Normal("y", op(pm.Normal("m")), 1, observed=Y)
        try:
            lj.sample(tune=2000, **SMALL)
        except KeyboardInterrupt as error:
            assert not isinstance(error, Exception), (
                f"`except Exception` swallows {type(error).__mro__}"
            )
    assert sent, "no Ctrl-C was sent"


@check
def durations_with_a_gap_as_data():
    """A column of durations that holds NaT is refused, as by pm.set_data, and not read as -9e18."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m", 0, 10) * pm.Data("days", Y), 1, observed=Y)
    days = pd.Series(pd.to_timedelta([1, 2, None, 4], "D"))
    with warnings.catch_warnings(action="ignore"):
        fit = _or_refused(lambda: lj.sample_many(model, [{"days": days}], **SMALL)[0])
    assert fit is None, f"fitted to {fit.constant_data['days'].values}"


@check
def a_store_and_integers_above_2_to_the_53():
    """A store refuses a model whose integer constant differs, however large that is."""

    def fit(stamp, path):
        with pm.Model():
            pm.Deterministic("stamp", np.array([stamp]) + (pm.Normal("m") > 100))
            return lj.sample(store=path, **SMALL).load()

    with tempfile.TemporaryDirectory() as path:
        fit(2**60, path)
        again = _or_refused(lambda: fit(2**60 + 1, path))
    assert again is None or (again.posterior["stamp"] == 2**60 + 1).all(), "the old model's draws"


def _assert_draws_outlast(group, build):
    """Ctrl-C comes 20 evaluations after those that the same fit takes without `group`."""
    calls = []
    op, _ = _interrupting(lambda _: calls.append(1))
    settings = SMALL | {"chains": 1}
    with _usual_ctrl_c():
        lj.sample(model=build(op), **settings)
        count = iter(range(10**9))
        op, sent = _interrupting(lambda _: next(count) == len(calls) + 20)
        try:
            fit = lj.sample(model=build(op), idata_kwargs={group: True}, **settings)
        except KeyboardInterrupt:
            raise AssertionError("Ctrl-C after the last draw lost the whole fit") from None
    assert sent and fit.posterior.sizes["draw"] == 200


@check
def ctrl_c_during_the_log_likelihood():
    """Ctrl-C while the log likelihood is computed, after the last draw, still returns the draws."""

    def build(op):
        with pm.Model() as model:
            pm.Normal("y", op(pm.Normal("m")), 1, observed=Y)
        return model

    _assert_draws_outlast("log_likelihood", build)


@check
def a_store_that_the_finder_has_opened():
    """The .DS_Store files of macOS neither make a new folder foreign nor damage a store."""
    with pm.Model(), tempfile.TemporaryDirectory() as path:
        pm.Normal("y", pm.Normal("m"), 1, observed=Y)
        for _ in range(2):
            for folder, _, _ in os.walk(path):
                Path(folder, ".DS_Store").write_bytes(b"Bud1")
            lj.sample(store=path, **SMALL)


@check
def data_sets_from_one_buffer():
    """A generator that refills one array gives sample_many each of its values, not the last."""

    def data_sets():
        buffer = np.empty(4)
        for shift in (0, 50):
            buffer[:] = Y + shift
            yield {"seen": buffer}

    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m", 0, 100), 1, observed=pm.Data("seen", Y))
    means = [
        float(fit.posterior["m"].mean()) for fit in lj.sample_many(model, data_sets(), **SMALL)
    ]
    assert np.allclose(means, [2.5, 52.5], atol=0.3), means
