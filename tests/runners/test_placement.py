"""With a GPU present, a fit runs where it should be faster. Here the CPU plays the GPU too."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py

import leapjet as lj
from leapjet import config
from leapjet.api import sampling
from leapjet.backend.precision import Precision
from leapjet.config import SampleConfig
from leapjet.model.graphs import ModelGraphs
from leapjet.options.running import PLACEMENT
from leapjet.runners import placement

CUDA = Precision("float64", "gpu")


def placed(model, **arguments):
    on_cpu = SampleConfig.from_arguments(device="cpu", **arguments)
    on_gpu = SampleConfig.from_arguments(device="cpu", precision=CUDA, **arguments)
    chosen = placement.faster(ModelGraphs(model), on_cpu, on_gpu)
    return chosen.precision.platform, chosen.device_reason


def robust(rows):
    with pm.Model() as model:
        seen = np.random.default_rng(0).normal(size=rows)
        pm.Logistic("y", pm.Normal("centre"), pm.HalfNormal("scale"), observed=seen)
    return model


def test_the_work_of_all_chains_decides():
    assert placed(robust(100))[0] == "cpu"
    assert placed(robust(1_000_000))[0] == "gpu"
    assert placed(robust(10_000))[0] == "cpu"
    assert placed(robust(10_000), chains=512)[0] == "gpu"


def test_the_fused_loop_counts_unless_it_is_turned_off():
    assert placed(robust(100_000)) == ("cpu", "a fused loop runs only on the CPU")
    assert placed(robust(100_000), chain_method="vectorized")[0] == "gpu"


def test_a_long_scan_stays_on_the_cpu():
    with pm.Model() as model:
        pull = pm.Normal("pull", shape=50)
        states = pytensor.scan(
            lambda last, pull: pt.tanh(last + pull),
            outputs_info=pt.zeros(50),
            non_sequences=pull,
            n_steps=20_000,
            return_updates=False,
        )
        pm.Potential("fit", -states.sum())
    platform, reason = placed(model, chain_method="vectorized")
    work = int(reason.split()[3].replace(",", ""))
    assert platform == "cpu" and work > PLACEMENT.least_cost


def test_effects_that_the_block_update_could_take_stay_on_the_cpu(monkeypatch):
    monkeypatch.setitem(vars(PLACEMENT), "least_cost", 1)
    with pm.Model() as model:
        level = pm.Normal("step", 0, pm.HalfNormal("scale"), shape=200).cumsum()
        pm.Poisson("y", pt.exp(level), observed=np.arange(200) % 5)
    assert placed(model) == ("cpu", "the block update runs only on the CPU")
    assert placed(model, kernel="nuts")[0] == "gpu"


@pytest.mark.filterwarnings("ignore")
def test_a_density_that_calls_python_stays_on_the_cpu(monkeypatch):
    monkeypatch.setitem(vars(PLACEMENT), "least_cost", 1)
    with pm.Model() as model:
        twice = wrap_py([pt.lscalar], [pt.dscalar])(lambda k: np.asarray(2.0 * k))
        pm.Normal("y", twice(pm.Poisson("k", 3)), observed=5.0)
    assert placed(model)[1] == "the density calls Python, which runs on the CPU"


@pytest.fixture
def with_gpu(monkeypatch):
    """Give `device=None` the settings of a GPU."""
    usual = SampleConfig.from_arguments

    def from_arguments(**given):
        return usual(**given | ({"precision": CUDA} if given["device"] is None else {}))

    monkeypatch.setattr(config.SampleConfig, "from_arguments", from_arguments)
    monkeypatch.setattr(sampling, "has_choice", lambda: True)


def test_the_choice_is_recorded_and_gives_the_draws_of_that_device(with_gpu):
    chosen, named = (
        lj.sample(model=robust(100), random_seed=1, quiet=True, device=device).posterior
        for device in (None, "cpu")
    )
    assert "a GPU pays from 1,000,000" in chosen.attrs["device_reason"]
    assert "device_reason" not in named.attrs
    np.testing.assert_array_equal(chosen["centre"], named["centre"])


def test_a_store_goes_on_where_it_was_begun(with_gpu, monkeypatch, tmp_path):
    options = {"model": robust(100), "random_seed": 1, "quiet": True, "store": tmp_path / "fit"}
    with monkeypatch.context() as patch:
        patch.setitem(vars(PLACEMENT), "least_cost", 1)
        first = lj.sample(20, **options).posterior["centre"].values
    more = lj.sample(30, **options).posterior
    assert more.attrs["device_reason"] == "the store was begun there"
    np.testing.assert_array_equal(more["centre"][:, :20], first)
