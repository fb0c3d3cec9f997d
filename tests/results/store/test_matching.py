"""A store resumes under the same labels and the same Python code, and under no other."""

import os
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.graph.op import Op
from scipy.stats import norm

import leapjet as lj
from leapjet.model import identity
from leapjet.model.code_digests import PythonOps
from leapjet.results.store import matching
from tests.fitting import fit, shared_grouped

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*only a Python implementation", "ignore:Explicitly requested dtype"
)

SHORT = {"tune": 20, "chains": 2}
SETTINGS = {"offset": 0.0}


def labelled(dim="wallet", data_dim="wallet", labels=("0xabcdef01", "0xabcdef02")):
    with pm.Model(coords={"wallet": labels, "shop": [1, 2]}) as model:
        pm.Normal("x", pm.Data("centre", [0.0, 1.0], dims=data_dim), dims=dim)
    return model


def test_other_dims_and_labels_are_refused(tmp_path):
    fit(labelled(), 5, store=tmp_path, **SHORT)
    for model, words in (
        (labelled(dim="shop"), "other dims: 'x'"),
        (labelled(data_dim="shop"), "other dims: 'centre'"),
        (labelled(labels=("0xabcdef02", "0xabcdef01")), "other coords.*'wallet'"),
    ):
        with pytest.raises(lj.LeapjetError, match=words):
            fit(model, 10, store=tmp_path, **SHORT)


def test_labels_that_show_their_address_resume(tmp_path):
    first, second = (labelled(labels=(object(), object())) for _ in range(2))
    fit(first, 5, store=tmp_path, **SHORT)
    assert fit(second, 10, store=tmp_path, **SHORT).posterior.sizes["draw"] == 10


def test_another_initval_of_the_model_is_refused(tmp_path):
    with pm.Model() as model:
        pm.NormalMixture("x", [0.5, 0.5], [-30, 30], 1, initval=-30)
    fit(model, 5, store=tmp_path, **SHORT)
    model.set_initval(model["x"], 30)
    with pytest.raises(lj.LeapjetError, match="another initval"):
        fit(model, 5, store=tmp_path, **SHORT)


@given(st.integers(-(2**63), 2**63 - 1), st.integers(0, 62))
def test_digests_keep_every_bit_of_an_integer(number, bit):
    digests = {identity.digest(np.array([3, each])) for each in (number, number ^ 2**bit)}
    assert len(digests) == 2
    is_exact = int(float(number)) == number
    assert (identity.digest(np.array([3.0, number])) in digests) or not is_exact


def test_a_store_whose_digests_round_integers_resumes(tmp_path, monkeypatch):
    with pm.Model() as model:
        pm.Deterministic("stamp", np.array([2**60 + 1]) + (pm.Normal("m") > 100))
    facts = matching._facts
    with monkeypatch.context() as patch, identity.rounding_integers():
        patch.setattr(matching, "_facts", lambda *given: facts(*given) | {"exact_integers": None})
        fit(model, 5, store=tmp_path, **SHORT)
    assert fit(model, 10, store=tmp_path, **SHORT).posterior.sizes["draw"] == 10


class Scaled(Op):
    """An Op with a setting, working state, and attributes that differ in every process."""

    __props__ = ()
    itypes = otypes = (pt.dscalar,)

    def __init__(self, factor):
        self.factor = factor
        self.calls = 0
        self.cache = {}
        self.lock = threading.Lock()
        self.noise = norm(0, 2)
        self.table = pd.DataFrame({"name": ["a", "b"], "weight": [1.0, 2.0]})

    def perform(self, node, inputs, outputs):
        self.calls += 1
        self.cache[float(inputs[0])] = self.last = inputs[0] * self.factor
        hidden = float(os.environ.get("HIDDEN_OFFSET", 0))
        if node.op.table["name"][0] in {"a", "e", "i", "o"}:
            outputs[0][0] = np.asarray(inputs[0] * self.factor + SETTINGS["offset"] + hidden)


def with_op(op):
    with pm.Model() as model:
        pm.Deterministic("out", op(pm.Normal("x")))
    return model


def wrapped(function):
    return pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])(function)


def shifted(shift):
    return wrapped(lambda x: x + shift)


def in_scan(op):
    return lambda x: pytensor.scan(op, sequences=[pt.stack([x, x])], return_updates=False)


def with_density(op):
    with pm.Model() as model:
        pm.CustomDist("y", pm.Normal("x"), logp=lambda y, x: op(y - x), observed=0.5)
    return model


def falling(gravity):
    ode = pm.ode.DifferentialEquation(
        lambda y, t, p: gravity - p[0] * y[0], [1.0, 2.0], n_states=1, n_theta=1
    )
    return with_op(lambda x: ode(y0=[0.0], theta=[x]))


def with_attribute(value):
    op = Scaled(2.0)
    op.extra = value
    return with_op(op)


CHANGES = {
    "code": lambda new: with_op(wrapped((lambda x: x - 1) if new else (lambda x: x + 1))),
    "closure": lambda new: with_op(shifted(new)),
    "default": lambda new: with_op(wrapped(lambda x, shift=new: x + shift)),
    "attribute": lambda new: with_op(Scaled(new)),
    "array": lambda new: with_attribute(np.arange(5000) == 2500 + new),
    "frame": lambda new: with_attribute(pd.DataFrame({"a": ["b"], "c": [new]})),
    "distribution": lambda new: with_attribute(norm(new)),
    "hexadecimal": lambda new: with_attribute(f"0xabcdef0{new}"),
    "scan": lambda new: with_op(in_scan(shifted(new))),
    "blockwise": lambda new: with_op(lambda x: pt.vectorize(shifted(new), "()->()")(x[None])),
    "density": lambda new: with_density(shifted(new)),
    "jax": lambda new: with_op(pytensor.wrap_jax(lambda x: x + new)),
}


@pytest.mark.parametrize(
    "build",
    [
        *(pytest.param(build, id=name) for name, build in CHANGES.items()),
        pytest.param(falling, marks=pytest.mark.exhaustive),
    ],
)
def test_digests_tell_a_changed_op_from_one_that_is_built_again(build):
    first, again, changed = (PythonOps(build(new)).digests() for new in (0, 0, 1))
    assert first == again
    assert any(first[name] != changed[name] for name in first.keys() & changed.keys())


def test_a_changed_op_in_a_deterministic_is_refused_and_its_working_state_is_not(
    tmp_path, monkeypatch
):
    op = Scaled(2.0)
    model = with_op(op)
    fit(model, 5, store=tmp_path, **SHORT)
    before = (tmp_path / "zarr.json").read_bytes()
    for change, words in (
        (lambda patch: patch.setattr(op, "factor", 2.0 + 1e-9), "'Scaled.factor'"),
        (lambda patch: patch.setitem(SETTINGS, "offset", 1e-9), "'Scaled.perform.SETTINGS'"),
        (lambda patch: patch.setenv("HIDDEN_OFFSET", "1"), "'out' now has another value"),
    ):
        with monkeypatch.context() as patch, pytest.raises(lj.LeapjetError, match=words):
            change(patch)
            fit(model, 10, store=tmp_path, **SHORT)
    assert (tmp_path / "zarr.json").read_bytes() == before
    posterior = fit(model, 10, store=tmp_path, **SHORT).posterior
    np.testing.assert_array_equal(posterior["out"], 2 * posterior["x"])


def test_getstate_frees_a_store_from_an_attribute_that_does_not_matter(tmp_path, monkeypatch):
    fit(with_attribute("Monday"), 5, store=tmp_path, **SHORT)
    with pytest.raises(lj.LeapjetError, match=r"'Scaled\.extra'.*__getstate__"):
        fit(with_attribute("Tuesday"), 10, store=tmp_path, **SHORT)
    monkeypatch.setattr(Scaled, "__getstate__", lambda op: {"factor": op.factor}, raising=False)
    assert fit(with_attribute("Tuesday"), 10, store=tmp_path, **SHORT).posterior.sizes["draw"] == 10


@pytest.mark.exhaustive
def test_unchanged_ops_resume_in_a_new_process(tmp_path):
    script = """
import sys
from tests.results.store.test_matching import *
for build in (*CHANGES.values(), falling):
    print(PythonOps(build(0)).digests())
result = fit(with_op(Scaled(2.0)), int(sys.argv[2]), store=sys.argv[1], **SHORT)
assert result.posterior.sizes["draw"] == int(sys.argv[2])
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script, tmp_path, draws],
            env=os.environ | {"PYTHONHASHSEED": draws},
        )
        for draws in ("5", "10")
    )
    assert first == second


def test_a_store_that_records_adapt_diag_as_a_diagonal_metric_resumes(tmp_path):
    options = {"store": tmp_path, "init": "adapt_diag"}
    fit(shared_grouped(), 10, metric="diag", **options)
    expected = fit(shared_grouped(), 20, metric="diag", init="adapt_diag").posterior["mean"]
    np.testing.assert_allclose(fit(shared_grouped(), 20, **options).posterior["mean"], expected)
    with pytest.raises(lj.LeapjetError, match="metric='diag', not 'low_rank'"):
        fit(shared_grouped(), 20, metric="low_rank", **options)
