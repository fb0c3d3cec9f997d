"""Each mistake gets an error of ours that names the user's variable and a way out."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import leapjet as lj
from tests.fitting import fit, shared_grouped


@pytest.mark.parametrize(
    ("arguments", "builtin", "words"),
    [
        ({"draws": -1}, ValueError, "draws must be a whole number of 0 or more"),
        ({"tune": -5}, ValueError, "tune"),
        ({"chains": 0}, ValueError, "chains"),
        ({"draws": 2.5}, ValueError, "draws"),
        ({"target_accept": 1.5}, ValueError, "between 0 and 1"),
        ({"max_treedepth": 99}, ValueError, "at most 30"),
        ({"random_seed": "seed"}, ValueError, "random_seed"),
        ({"device": "abacus"}, ValueError, "'abacus'.*Use 'cpu'"),
        ({"device": []}, ValueError, "devices of one kind"),
        ({"metric": "dense"}, ValueError, "'low_rank'"),
        ({"engine": "stan"}, ValueError, "'numpyro'"),
        ({"initvals": {"meen": 0}}, ValueError, "'meen'.*'mean' and 'width'"),
        ({"initvals": {"mean": [0, 1]}}, ValueError, r"'mean' has shape \(3,\)"),
        ({"initvals": [{}, {}], "chains": 4}, ValueError, "2 entries for 4 chains"),
        ({"initvals": {"scaled": 0, "mean": 0}}, ValueError, "'scaled', which is not a free"),
        ({"target_ess": 0}, ValueError, "target_ess must be a finite number above 0"),
        ({"target_ess": np.nan}, ValueError, "target_ess"),
        ({"target_ess": "400"}, ValueError, "target_ess"),
        ({"nuts_sampler": "nutpy"}, ValueError, "'nutpy'.*'nutpie'"),
        ({"nuts": {"adaptation": "flow"}}, ValueError, "'flow'.*'low_rank'"),
        (
            {"max_treedepth": 5, "nuts": {"maxdepth": 6}},
            ValueError,
            "twice.*maxdepth= inside nuts=",
        ),
        ({"initvals": {"width": -1}}, ValueError, "'width'.*support"),
        ({"var_names": ["y"]}, ValueError, "'y'.*'scaled'"),
        ({"step": "slice"}, ValueError, "step="),
        ({"drawz": 5}, TypeError, "'drawz'"),
        ({"var_names": 3}, TypeError, "var_names takes a list"),
        ({"idata_kwargs": {"coords": 3}}, TypeError, "coords.*takes a dict"),
        ({"idata_kwargs": {"dims": {"mean": 3}}}, TypeError, "dims.*takes a dict"),
        ({"idata_kwargs": {"log_lik": True}}, ValueError, "'log_likelihood'"),
        ({"draws": 10**9, "chains": 64}, MemoryError, "(?s)GB.*var_names.*store"),
        ({"store": 3}, TypeError, "path of a folder"),
        ({"store": "fit", "engine": "numpyro"}, ValueError, "engine='leapjet'"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, builtin, words):
    with pytest.raises(lj.LeapjetError, match=words) as caught:
        fit(shared_grouped(), **arguments)
    assert isinstance(caught.value, builtin)
    assert len(caught.traceback) <= 3


def test_no_model():
    with pytest.raises(lj.LeapjetError, match="with model:"):
        lj.sample()


def test_no_free_variable():
    with pm.Model():
        pm.Normal("y", observed=1.0)
        with pytest.raises(lj.LeapjetError, match="no free variable"):
            lj.sample()


def test_data_outside_the_support():
    with pm.Model() as model:
        pm.Gamma("wait", 2, pm.HalfNormal("rate"), observed=pm.Data("minutes", [1.0, -2.0]))
    with pytest.raises(lj.LeapjetError, match=r"'wait' is -inf at entry \[1\].*'minutes'"):
        fit(model)


def test_a_gradient_that_is_not_finite():
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("root", pm.math.sqrt(x * pm.Data("dose", np.zeros(2))))
    with pytest.raises(lj.LeapjetError, match="gradient of the density of 'root' in 'x'"):
        fit(model)


def test_a_dim_that_a_datatree_cannot_hold_is_refused_before_the_run():
    with pm.Model(coords={"km/h": [30, 50]}) as model:
        pm.Normal("x", dims="km/h")
    with pytest.raises(lj.LeapjetError, match="km/h"):
        fit(model)


def test_a_simulator_is_refused_by_name():
    with pm.Model() as model:
        pm.Simulator(
            "y", lambda rng, at, size: rng.normal(at, 1, size), pm.Normal("at"), observed=[1.0]
        )
    with pytest.raises(lj.LeapjetError, match=r"'y' is itself random.*sample_smc"):
        fit(model)


@pytest.mark.parametrize("name", ["chain", "draw"])
def test_a_variable_named_like_an_axis_of_the_result_is_refused(name):
    with pm.Model() as model:
        pm.Normal(name)
    with pytest.raises(lj.LeapjetError, match=f"'{name}'. Rename"):
        fit(model)


def test_an_error_survives_the_way_back_from_another_process():
    with pytest.raises(MemoryError) as caught:
        fit(shared_grouped(), 10**9, chains=64)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))


@pytest.mark.parametrize("outputs", [3.0, {"name": None}])
def test_a_function_of_something_that_is_no_graph(outputs):
    with pytest.raises(lj.LeapjetError, match="take PyTensor variables"):
        lj.function([], outputs)


TIMES = {
    "durations": pd.Series(pd.to_timedelta([1, 2, 3], "D")),
    "dates": np.array(["2020-01-01", "2020-01-02", "NaT"], "datetime64[ns]"),
    "with a zone": pd.Series(pd.date_range("2020", periods=3, tz="UTC")),
    "categories": pd.Categorical(pd.date_range("2020", periods=3)),
    "beside numbers": np.array([1.0, 2.0, np.timedelta64(3, "D")], object),
}


@pytest.mark.parametrize("times", TIMES)
def test_dates_and_durations_are_refused_by_name(times):
    with pm.Model() as model:
        pm.Normal("x", pm.Data("days", np.ones(3)))
    with pytest.raises(lj.LeapjetError, match="'days' holds dates or durations"):
        lj.compile(model).logp({"x": np.zeros(3)}, {"days": TIMES[times]})
    with pytest.raises(lj.LeapjetError, match=r"initvals\['x'\] holds dates or durations"):
        lj.sample(model=model, initvals={"x": TIMES[times]})
