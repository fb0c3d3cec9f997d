"""What is drawn again and what is kept, the forms that a posterior may take, and their faults."""

import warnings

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from pymc.exceptions import ImplicitFreezeWarning

import leapjet as lj
from tests.fitting import compilations
from tests.forward import REFERENCE, assert_same_distribution, assert_same_layout

CHAINS, DRAWS = 2, 150
QUIET = {"random_seed": 0, "progressbar": False}


def regression():
    coords = {"row": range(4), "group": ["a", "b"]}
    with pm.Model(coords=coords) as model:
        x = pm.Data("x", [0.0, 1.0, 2.0, 3.0], dims="row")
        member = pm.Data("member", [0, 1, 0, 1], dims="row")
        slope = pm.Normal("slope")
        level = pm.Normal("level", pm.Normal("centre"), dims="group")
        mean = pm.Deterministic("mean", level[member] + slope * x, dims="row")
        pm.Deterministic("twice", 2 * slope)
        y = pm.Normal("y", mean, 0.1, observed=pm.Data("seen", np.zeros(4), dims="row"), dims="row")
        pm.Deterministic("total", y.sum())
    return model


def made_up_fit(model):
    """Far from the prior, and with Deterministics that are off, so that each source shows."""
    rng, leading = np.random.default_rng(0), (CHAINS, DRAWS)
    centres = {"slope": 10, "centre": 30, "level": [50, 70], "mean": [-100] * 4, "twice": -200}
    variables = {
        name: (
            ("chain", "draw", *model.named_vars_to_dims.get(name, ())),
            rng.normal(centre, 0.1, leading + np.shape(centre)),
        )
        for name, centre in centres.items()
    }
    coords = {"chain": [0, 1], "draw": range(DRAWS), **{k: [*v] for k, v in model.coords.items()}}
    constants = {name: ("row", model[name].get_value()) for name in ("x", "member")}
    return xr.DataTree.from_dict(
        {
            "posterior": xr.Dataset(variables, coords),
            "constant_data": xr.Dataset(constants, {"row": range(4)}),
            "observed_data": xr.Dataset({"y": ("row", np.zeros(4))}, {"row": range(4)}),
        }
    )


@pytest.fixture(scope="module")
def model():
    return regression()


@pytest.fixture
def fit(model):
    return made_up_fit(model)


def new_values(model):
    model.set_data("x", [5.0, 6.0, 7.0, 8.0])
    return model


def new_rows(model):
    data = {"x": [5.0, 6.0], "member": [1, 0], "seen": np.zeros(2)}
    pm.set_data(data, model, coords={"row": [10, 11]})
    return model


def new_groups(model):
    model.set_dim("group", 3, ["c", "d", "e"])
    model.set_data("member", [0, 1, 2, 2])
    return model


def forecast(_):
    with pm.Model(coords={"ahead": range(3)}) as model:
        start = pm.DiracDelta.dist(pm.Flat("centre"))
        pm.GaussianRandomWalk("future", pm.Flat("slope"), 0.1, init_dist=start, dims="ahead")
    return model


SCENARIOS = {
    "unchanged": (lambda model: model, {}),
    "copies": (lambda model: model, {"var_names": ["slope", "mean", "twice", "y"]}),
    "new values": (new_values, {"var_names": ["mean", "twice", "y"]}),
    "frozen Deterministic": (new_values, {"var_names": ["mean", "y"], "freeze_vars": ["mean"]}),
    "new rows": (new_rows, {"predictions": True}),
    "new rows, extended": (new_rows, {"predictions": True, "extend_inferencedata": True}),
    "new groups": (new_groups, {"sample_vars": ["level", "y"]}),
    "resampled ancestor": (lambda m: m, {"sample_vars": "centre", "var_names": ["centre", "y"]}),
    "resampled Deterministic": (lambda model: model, {"sample_vars": ["twice"]}),
    "forecast": (forecast, {"var_names": ["future"], "predictions": True}),
    "do": (lambda model: pm.do(model, {"slope": -10.0}), {"var_names": ["mean", "twice", "y"]}),
    "do on data": (lambda model: pm.do(model, {"x": np.full(4, 9.0)}), {}),
    "observe": (lambda model: pm.observe(model, {"slope": 1.0}), {"extend_inferencedata": True}),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_what_is_drawn_again_and_warned_of_is_as_in_pymc(scenario, fit):
    change, options = SCENARIOS[scenario]
    model, results, warned = change(regression()), [], []
    for library, extras in ((lj, {}), (pm, REFERENCE)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            call = library.sample_posterior_predictive
            results.append(call(fit.copy(), model, **options, **QUIET, **extras))
        warned.append([str(w.message) for w in caught if w.category is ImplicitFreezeWarning])
    ours, theirs = results
    assert warned[0] == warned[1]
    assert_same_layout(ours, theirs)
    group = "predictions" if options.get("predictions") else "posterior_predictive"
    for name, expected in theirs[group].data_vars.items():
        assert_same_distribution(ours[group][name].values, expected.values, name)


def test_each_draw_uses_its_own_parameters_and_new_data_compiles_nothing(fit):
    model, options = new_values(regression()), {"var_names": ["mean", "y"], **QUIET}
    lj.sample_posterior_predictive(fit, model, **options)
    model.set_data("x", x := np.array([-1.0, 4.0, 0.0, 2.5]))
    with compilations() as compiled:
        new = lj.sample_posterior_predictive(fit.isel(draw=slice(77)), model, **options)
    assert not compiled
    old, new = fit.posterior.isel(draw=slice(77)), new.posterior_predictive
    expected = old["level"].values[..., [0, 1, 0, 1]] + old["slope"].values[..., None] * x
    np.testing.assert_allclose(new["mean"], expected, rtol=1e-14)
    assert np.abs(new["y"] - expected).max() < 0.6  # six standard deviations


def from_disk(fit, folder):
    fit.to_netcdf(folder / "fit.nc", engine="h5netcdf")
    return xr.open_datatree(folder / "fit.nc", engine="h5netcdf")


def as_points(fit, _):
    chain = fit.posterior.isel(chain=0)
    return [{name: v.values[i] for name, v in chain.data_vars.items()} for i in range(20)]


FORMS = {
    "thinned": (lambda fit, _: fit.sel(draw=slice(None, None, 7)), {}),
    "from disk": (from_disk, {}),
    "group": (lambda fit, _: fit.posterior, {}),
    "transposed": (lambda fit, _: fit.posterior.to_dataset().transpose(), {}),
    "float32": (lambda fit, _: fit.posterior.to_dataset().astype("float32"), {}),
    "stacked": (
        lambda fit, _: fit.posterior.to_dataset().stack(sample=["chain", "draw"]),
        {"sample_dims": ["sample"]},
    ),
    "three dims": (
        lambda fit, _: fit.posterior.to_dataset().expand_dims(copy=2),
        {"sample_dims": ["chain", "draw", "copy"]},
    ),
    "points": (as_points, {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_posterior_in_any_form_gives_what_it_does_in_pymc(form, model, fit, tmp_path):
    convert, options = FORMS[form]
    trace, options = convert(fit, tmp_path), {"sample_vars": ["mean"], **options, **QUIET}
    ours = lj.sample_posterior_predictive(trace, model, **options)
    theirs = pm.sample_posterior_predictive(trace, model, **options, **REFERENCE)
    assert_same_layout(ours, theirs)
    xr.testing.assert_allclose(ours.posterior_predictive, theirs.posterior_predictive, rtol=1e-12)


@pytest.mark.filterwarnings("ignore")
def test_a_multitrace_of_pymcs_sampler_is_accepted():
    with pm.Model():
        pm.Normal("y", pm.Normal("centre"), 1e-6, observed=0.0)
        trace = pm.sample(
            5,
            tune=0,
            chains=2,
            cores=1,
            step=pm.Slice(**REFERENCE),
            return_inferencedata=False,
            **QUIET,
            **REFERENCE,
        )
        new = lj.sample_posterior_predictive(trace, **QUIET).posterior_predictive
    np.testing.assert_allclose(new["y"], trace.get_values("centre", combine=False), atol=1e-5)


def test_extending_twice_warns_and_returns_the_same_tree(model, fit):
    assert lj.sample_posterior_predictive(fit, model, extend_inferencedata=True) is fit
    with pytest.warns(UserWarning, match="'posterior_predictive' already exist"):
        lj.sample_posterior_predictive(fit, model, extend_inferencedata=True)


def test_potentials_are_warned_of():
    with pm.Model():
        pm.Potential("pull", -(pm.Normal("x") ** 2))
        with pytest.warns(UserWarning, match="Potentials.*'pull'"):
            lj.sample_prior_predictive(2)


def without(fit, name):
    return fit.posterior.to_dataset().drop_vars(name)


FAULTS = {
    "lack 'slope'": lambda fit, model: lj.compute_deterministics(
        without(fit, "slope"), model=model
    ),
    "lack 'level'": lambda fit, model: lj.compute_log_likelihood(
        without(fit, "level"), model=model, extend_inferencedata=False
    ),
    r"'level' has shape \(\)": lambda fit, model: lj.sample_posterior_predictive(
        fit.posterior.to_dataset().isel(group=0), model
    ),
    r"'level' has shape \(1,\).*\(2,\)": lambda fit, model: lj.compute_log_likelihood(
        fit.isel(group=[0]), model=model
    ),
    r"'level' has shape \(2,\).*\(3,\)": lambda fit, _: lj.sample_posterior_predictive(
        fit, new_groups(regression()), freeze_vars=["level"]
    ),
    "var_names holds 'z'": lambda _, model: lj.sample_prior_predictive(5, model, ["z"]),
    "var_names holds 'slope'": lambda fit, model: lj.compute_log_likelihood(
        fit, model=model, var_names=["slope"]
    ),
    "sample_vars holds 'x'": lambda fit, model: lj.sample_posterior_predictive(
        fit, model, sample_vars="x"
    ),
    "freeze_vars holds 'y'": lambda fit, model: lj.sample_posterior_predictive(
        fit, model, freeze_vars="y"
    ),
    "'slope' is in both": lambda fit, model: lj.sample_posterior_predictive(
        fit, model, sample_vars="slope", freeze_vars="slope"
    ),
    "sample_dims is": lambda fit, model: lj.sample_posterior_predictive(fit.isel(chain=0), model),
    "no group 'posterior'": lambda fit, model: lj.sample_posterior_predictive(
        fit.drop_nodes("posterior"), model
    ),
    "trace takes": lambda _, model: lj.sample_posterior_predictive("fit.nc", model),
    "draws must be": lambda _, model: lj.sample_prior_predictive(0, model),
    "There is no model": lambda fit, _: lj.sample_posterior_predictive(fit),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_gets_a_clear_error(message, model, fit):
    with pytest.raises(lj.LeapjetError, match=message):
        FAULTS[message](fit, model)


@pytest.mark.parametrize("form", [tuple, str])
def test_labels_that_are_tuples_show_whether_a_dim_has_changed(form):
    pairs = [("a", 1), ("b", 2)]
    with pm.Model(coords={"pair": pairs}) as model:
        pm.Normal("y", pm.Normal("level", dims="pair"), 1e-9, observed=[0, 0], dims="pair")
    labels = np.fromiter(map(form, pairs), object)
    draws = xr.Dataset({"level": (("chain", "draw", "pair"), [[[3.0, 4.0]]])}, {"pair": labels})
    with warnings.catch_warnings(action="error", category=ImplicitFreezeWarning):
        drawn = lj.sample_posterior_predictive(draws, model, **QUIET).posterior_predictive
    np.testing.assert_allclose(drawn["y"], [[[3, 4]]], rtol=1e-6)
    groups = (
        drawn,
        lj.sample_prior_predictive(2, model).prior,
        lj.sample_posterior_predictive(draws, model, predictions=True, **QUIET).predictions,
        lj.compute_log_likelihood(draws, model=model, extend_inferencedata=False),
    )
    assert all(group["pair"].values.tolist() == pairs for group in groups)
    model.set_dim("pair", 2, pairs[::-1])
    with pytest.warns(ImplicitFreezeWarning, match="level"):
        lj.sample_posterior_predictive(draws, model, **QUIET)
