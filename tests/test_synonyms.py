"""The arguments of other samplers have the effect of leapjet's own."""

import numpy as np
import pymc as pm
import pytest

from leapjet.config import SampleConfig
from tests.fitting import fit, shared_grouped


def settings(**arguments):
    return vars(SampleConfig.from_arguments(**arguments)) | {"seed": None}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"nuts": {"maxdepth": 7}}, {"max_treedepth": 7}),
        ({"maxdepth": 7, "max_treedepth": None}, {"max_treedepth": 7}),
        ({"nuts_sampler_kwargs": {"max_tree_depth": 7}}, {"max_treedepth": 7}),
        ({"nuts": {"nuts_kwargs": {"max_tree_depth": 7}}}, {"max_treedepth": 7}),
        ({"nuts": {"adaptation": "low_rank"}, "metric": "auto"}, {"metric": "low_rank"}),
        ({"adaptation": "draw_diag"}, {"metric": "diag"}),
        ({"nuts": {"chain_method": "vectorized"}}, {"chain_method": "vectorized"}),
        ({"nuts": {"backend": "jax", "gradient_backend": "jax"}}, {}),
        ({"backend": "numba", "compile_kwargs": {"gradient_backend": "pytensor"}}, {}),
        ({"nuts": {"postprocessing_backend": "cpu"}}, {}),
        ({"nuts_sampler": "numpyro", "engine": "leapjet"}, {"engine": "numpyro"}),
        ({"nuts_sampler": "nutpie"}, {}),
        ({"nuts_sampler": "pymc", "step": None, "init": "AUTO"}, {}),
    ],
)
def test_another_samplers_argument_means_one_of_ours(theirs, ours):
    assert settings(**theirs) == settings(**ours)


def test_a_nuts_step_gives_the_settings_that_the_user_changed():
    with pm.Model():
        pm.Normal("x")
        step = pm.NUTS(target_accept=0.95, compile_kwargs={"mode": "FAST_COMPILE"})
    assert settings(step=step) == settings(step=[step]) == settings(target_accept=0.95)
    assert settings(step=step, max_treedepth=5) == settings(target_accept=0.95, max_treedepth=5)


def test_a_list_of_whole_points_sets_the_chains_and_their_starts():
    points = [{"mean": [i] * 3, "width": 1, "width_log__": 0, "scaled": [i] * 3} for i in range(3)]
    unmoved = fit(shared_grouped(), 0, tune=0, initvals=points, init="adapt_diag")
    assert unmoved.posterior.sizes["chain"] == 3
    np.testing.assert_array_equal(unmoved["sampler"]["position"][:, 0], [0, 1, 2])
