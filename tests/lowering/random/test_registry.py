import inspect

import jax
import numpy as np
import pytest
from pymc.data import MinibatchIndexRV
from pymc.distributions.multivariate import StickBreakingWeightsRV
from pytensor.tensor.random import basic as pt
from pytensor.tensor.random.op import RandomVariable

from leapjet.lowering.random import draw, has_sampler
from tests.lowering.random.cases import NO_SAMPLER


def descendants(cls):
    for child in cls.__subclasses__():
        yield child
        yield from descendants(child)


def test_every_shipped_random_variable_has_a_sampler_or_a_reason():
    shipped = [
        cls
        for cls in descendants(RandomVariable)
        if cls.__module__.startswith(("pytensor.", "pymc."))
        and not inspect.isabstract(cls)
        and cls is not pt.ScipyRandomVariable
    ]
    assert MinibatchIndexRV in shipped
    for cls in shipped:
        assert has_sampler(object.__new__(cls)) != issubclass(cls, NO_SAMPLER), cls


@pytest.mark.parametrize("method", ["rng_fn", "rng_fn_scipy", "perform"])
def test_a_subclass_that_draws_its_own_way_has_no_sampler(method):
    assert not has_sampler(type("Own", (pt.CauchyRV,), {method: lambda *_: 0})())


def test_a_new_name_matters_only_where_it_selects_numpys_sampler():
    assert not has_sampler(type("Renamed", (pt.NormalRV,), {"name": "laplace"})())
    assert has_sampler(type("Renamed", (pt.CauchyRV,), {"name": "lorentz"})())


def test_a_size_that_the_parameters_do_not_fit_is_refused():
    with pytest.raises(ValueError, match="do not fit size"):
        draw(pt.normal, jax.random.key(0), (1,), [np.zeros(3), np.ones(1)], "float32")


def test_a_traced_length_raises_jaxs_error():
    def run(breaks):
        return draw(StickBreakingWeightsRV(), jax.random.key(0), None, [1.0, breaks], "float32")

    with pytest.raises(jax.errors.TracerArrayConversionError):
        jax.jit(run)(3)
