"""Rows are padded where that changes nothing, and so a few more or fewer need no new program."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leapjet.errors import DataError
from leapjet.model.rows import padded_length
from tests.oracle import assert_matches, target_of


def two_outcomes(x, y, b):
    mean = pt.tanh(x @ b)
    pm.Normal("first", mean, 1, observed=y)
    pm.Laplace("second", mean, 2, observed=y)


def counts(y):
    return np.abs(y).round().astype(int) % 3


def three(x, b):
    return (x @ b)[:, None] * np.array([0.0, 1.0, -0.5])


BY_ROW = {
    "scales": lambda x, y, b: pm.StudentT(
        "y", nu=3, mu=x @ b, sigma=pt.exp(x[:, 0] * b[0]), observed=y
    ),
    "binomial": lambda x, y, b: pm.Binomial("y", counts(y) + 1, logit_p=x @ b, observed=counts(y)),
    "groups": lambda x, y, b: pm.Poisson("y", pt.exp(b[counts(y) % 2]), observed=counts(y)),
    "classes": lambda x, y, b: pm.Categorical("y", logit_p=three(x, b), observed=counts(y)),
    "no predictor": lambda x, y, b: pm.Laplace("y", b[0], 1, observed=y),
    "columns": lambda x, y, b: pm.Laplace("y", x * b, 1, observed=np.c_[y, -y]),
    "row sums": lambda x, y, b: pm.Laplace("y", (x * b).sum(axis=1), 1, observed=y),
    "mixture": lambda x, y, b: pm.NormalMixture("y", [0.3, 0.7], mu=x * b, sigma=1, observed=y),
    "censored": lambda x, y, b: pm.Censored(
        "y", pm.Normal.dist(x @ b), -1, 1, observed=y.clip(-1, 1)
    ),
    "standardised": lambda x, y, b: pm.Laplace("y", (x - x.mean(axis=0)) @ b, 1, observed=y),
    "two outcomes": two_outcomes,
}
ACROSS_ROWS = {
    "running sum": lambda x, y, b: pm.Laplace("y", (x @ b).cumsum(), 1, observed=y),
    "centred": lambda x, y, b: pm.Laplace("y", x @ b - (x @ b).mean(), 1, observed=y),
    "shares": lambda x, y, b: pm.Laplace("y", pt.special.softmax(x @ b, axis=0), 1, observed=y),
    "lagged": lambda x, y, b: pm.Laplace("y", (x @ b)[1:] - (x @ b)[:-1], 1, observed=y[1:]),
    "reversed": lambda x, y, b: pm.Laplace("y", (x @ b)[::-1], 1, observed=y),
    "shuffled": lambda x, y, b: pm.Laplace("y", (x @ b)[np.argsort(y)], 1, observed=y),
    "counted": lambda x, y, b: pm.Laplace("y", x @ b / (x @ b).shape[0], 1, observed=y),
    "pairs": lambda x, y, b: pm.Laplace("y", pt.outer(x @ b, x @ b), 1, observed=np.outer(y, y)),
    "one each": lambda x, y, b: pm.Laplace("y", pm.Normal("z", x @ b), 1, observed=y),
}


def built(likelihood, rows, in_data):
    rng = np.random.default_rng(rows)
    x, y = rng.normal(size=(rows, 2)), rng.normal(0, 1.5, rows)
    with pm.Model() as model:
        x = pm.Data("x", x) if in_data else pt.as_tensor(x)
        likelihood(x, y, pm.Normal("b", shape=2))
    return model


@pytest.mark.parametrize("in_data", [False, True], ids=["arrays", "pm.Data"])
@pytest.mark.parametrize("name", BY_ROW | ACROSS_ROWS)
@pytest.mark.quick_every(3)
def test_the_density_and_its_gradient_are_pymcs(name, in_data):
    assert_matches(built((BY_ROW | ACROSS_ROWS)[name], 43, in_data))


@pytest.mark.parametrize("in_data", [False, True], ids=["arrays", "pm.Data"])
@pytest.mark.parametrize("name", BY_ROW)
@pytest.mark.quick_every(3)
def test_a_few_rows_more_have_the_same_code(name, in_data):
    fewer, more = (target_of(built(BY_ROW[name], rows, in_data)) for rows in (43, 47))
    assert fewer.code.key == more.code.key


def test_data_of_unequal_lengths_is_refused_although_it_would_be_padded_alike():
    with pm.Model() as model:
        mean = pm.Normal("b") * pm.Data("x", np.ones(43))
        pm.Laplace("y", mean, 1, observed=pm.Data("seen", np.ones(43)))
        assert_matches(model)
        pm.set_data({"x": np.ones(44)})
        with pytest.raises(DataError, match=r"'x'"):
            target_of(model)


@given(st.integers(1, 2**18), st.integers(1, 1000))
def test_padding_adds_a_bounded_share(rows, width):
    added = padded_length(rows, rows * width) - rows
    assert 0 <= added <= rows / 4 + 8
    assert added * width <= max(2**12 + 8 * width, rows * width / 32 + 8 * width)
