"""What the graph analysis concludes must hold in PyMC's own density."""

import itertools

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.conditional.op import ifelse

from leapjet.backend.precision import FLOAT64
from leapjet.errors import ModelError
from leapjet.model.data import ModelData
from leapjet.model.discrete.plan import plan
from leapjet.model.graphs import ModelGraphs
from leapjet.model.starts import default_point
from leapjet.target.coordinates import Coordinates
from tests.oracle import QUICK

N, K = 6, 3
RNG = np.random.default_rng(0)
TABLE, Y = RNG.normal(size=(K, K)), RNG.normal(size=N)
GROUP = np.array([0, 0, 5, 2, 2, 2, 1])


def planned(model):
    graphs = ModelGraphs(model)
    point = default_point(graphs, ModelData())
    return plan(
        graphs, ModelData(), point, Coordinates.of(graphs, point, FLOAT64).forms, FLOAT64
    ), point


def colours(block):
    return len(block.independence.owner) if block.independence else None


def labelled(use, **options):
    with pm.Model(**options) as model:
        z = pm.Categorical("z", [0.2, 0.3, 0.5], shape=N, initval=np.ones(N, int))
        use(z, pm.Normal("mu", shape=K, initval=[0.4, 1.1, 2.3]))
    return model


def assert_sound(model):
    """Changing a whole colour at once tells each site what changing it alone does in PyMC."""
    (block, *_), point = planned(model)
    if block.independence is None:
        return block
    folding, colour, owner = block.independence
    compiled = model.compile_logp(mode=QUICK)

    def logp(z):
        try:
            return compiled(point | {"z": z})
        except (IndexError, AssertionError):
            return -np.inf

    def entries(z):
        with FLOAT64.scope():
            pieces, _ = block.density.trace.call(block.density.arguments, point["mu"], z)
        parts = [sum(np.sum(np.asarray(pieces[i]), a).ravel() for i, a in g) for g in folding]
        return np.concatenate(parts)

    rng, z = np.random.default_rng(1), point["z"]
    assert np.isfinite(logp(z))
    for c, _ in itertools.product(range(len(owner)), range(6)):
        moved = np.where(colour == c, rng.integers(K, size=N), z)
        changes = np.bincount(owner[c], entries(moved) - entries(z), N + 1)
        assert changes[N] == 0
        for site in np.flatnonzero(colour == c):
            alone = np.where(np.arange(N) == site, moved, z)
            both = np.nan_to_num([changes[site], logp(alone) - logp(z)], nan=-1e9, neginf=-1e9)
            np.testing.assert_allclose(*both, atol=1e-9)
        # Go on from another point, since a dependence may vanish at the first.
        z = moved if np.isfinite(logp(moved)) else z
    return block


def observe(mean, sigma=1.0, y=Y):
    return pm.Normal("y", mean, sigma, observed=y)


def penalise(term):
    return pm.Potential("term", term)


def markov(z, mu):
    moves = pt.special.softmax(TABLE * mu, axis=-1)
    penalise(pm.logp(pm.Categorical.dist(moves[z[:-1]]), z[1:]).sum())
    observe(mu[z])


def recurrence(z, mu):
    observe(pytensor.scan(lambda a, b, c: a + b * c, z, pt.zeros(()), mu[0], return_updates=False))


def mixture(z, mu):
    """A negative scale removes one component from every row, and is not fatal."""
    parts = [pm.Normal.dist(0, mu[z] - 0.5), pm.Normal.dist(pt.ones(N))]
    pm.Mixture("y", [0.5, 0.5], parts, observed=Y)


USES = {
    "elementwise": (1, lambda z, mu: observe(pt.switch(z > 0, mu[0], z * mu[1]))),
    "index": (1, lambda z, mu: observe(mu[z], pt.exp(mu)[z])),
    "data index": (1, lambda z, mu: observe(mu[z[pm.Data("g", GROUP)]], y=np.arange(7.0))),
    "two terms": (1, lambda z, mu: (observe(mu[z]), pm.Poisson("c", 1 + z, observed=range(N)))),
    "trailing axis": (1, lambda z, mu: observe((TABLE * mu)[z], y=np.ones((N, K)))),
    "leading axis": (1, lambda z, mu: observe((TABLE * mu)[:, z], y=np.ones((K, N)))),
    "one-hot": (1, lambda z, mu: observe(pt.zeros((N, K))[np.arange(N), z].set(1) @ mu)),
    "vector rows": (
        1,
        lambda z, mu: pm.MvNormal("y", (TABLE * mu)[z], np.eye(K) + 1, observed=np.ones((N, K))),
    ),
    "summed potential": (1, lambda z, mu: penalise(mu[0] * (z * Y).sum() - (z**2).sum() / 3)),
    "truncated": (1, lambda z, mu: pm.TruncatedNormal("y", 0, mu[z], lower=-9, observed=Y)),
    "invalid scale": (1, lambda z, mu: observe(0, mu[z] - np.linspace(0, 1, N))),
    "index out of range": (1, lambda z, mu: observe(mu[z + np.arange(N) % 2])),
    "assertion": (1, lambda z, mu: observe(pytensor.raise_op.Assert()(mu[z], pt.all(z > Y - 1)))),
    "markov": (2, markov),
    "reversed": (2, lambda z, mu: observe(mu[z] * z[::-1])),
    "rolled": (2, lambda z, mu: observe(mu[z] * pt.roll(z, 1))),
    "row sums": (3, lambda z, mu: observe(mu[z].reshape((2, 3)).sum(1), y=Y[:2])),
    "sum": (None, lambda z, mu: observe(mu[z] + z.sum())),
    "squared sum": (None, lambda z, mu: penalise(-(mu[z].sum() ** 2))),
    "product of sums": (None, lambda z, mu: penalise(mu[z].sum() * z.sum())),
    "cumsum": (None, lambda z, mu: observe(mu[z].cumsum())),
    "dot": (None, lambda z, mu: observe(np.outer(Y, Y) @ mu[z])),
    "outer": (None, lambda z, mu: penalise(mu[z][:, None] * z)),
    "indexes itself": (None, lambda z, mu: observe(mu[z[z + 3]] + z[z])),
    "counts": (None, lambda z, mu: penalise(pt.gammaln(pt.ones(K)[z].inc(1)) * mu)),
    "softmax": (None, lambda z, mu: observe(pt.special.softmax(mu[z], axis=0))),
    "scan": (None, recurrence),
    "branch": (None, lambda z, mu: observe(ifelse(mu[0] > 0, mu[z], mu[z + 1]))),
    "mixture": (None, mixture),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.quick_every(3)
def test_sites_are_updated_together_exactly_where_that_is_valid(name):
    expected, use = USES[name]
    assert colours(assert_sound(labelled(use))) == expected


def test_checks_that_the_model_turns_off_cost_no_independence():
    assert colours(assert_sound(labelled(mixture, check_bounds=False))) == 1


STEPS = [
    lambda x, z: pt.sin(x) * z,
    lambda x, z: x[::-1],
    lambda x, z: x * pt.roll(x, 2),
    lambda x, z: x[GROUP[:N]],
    lambda x, z: x[z],
    lambda x, z: pt.as_tensor(Y)[z] + x,
    lambda x, z: x[1:3].set(z[4:]),
    lambda x, z: x[GROUP[:3]].inc(z[3:]),
    lambda x, z: x[z[0]].set(2.0),
    lambda x, z: x[Y > 0].set(z[5]),
    lambda x, z: x.reshape((2, 3)).T.ravel(),
    lambda x, z: x.reshape((3, 2)).cumsum(1).ravel(),
    lambda x, z: pt.repeat(x.reshape((2, 3)).max(0), 2),
    lambda x, z: pt.concatenate([x[3:], z[:3]]),
    lambda x, z: (x.reshape((2, 3)) @ TABLE).ravel(),
    lambda x, z: x.reshape((3, 2))[z[:3], [0, 1, 0]].repeat(2),
    lambda x, z: pt.sort(x.reshape((2, 3)), axis=0).ravel(),
    lambda x, z: pt.special.softmax(x.reshape((3, 2)), axis=1).ravel(),
    lambda x, z: pt.switch(z[2] > 0, x, -x),
    lambda x, z: x - x.mean(),
]


@settings(max_examples=20)
@given(st.lists(st.sampled_from(range(len(STEPS))), min_size=1, max_size=3))
def test_blocks_found_in_random_graphs_are_independent(steps):
    def use(z, mu):
        x = mu[z]
        for step in steps:
            x = STEPS[step](x, z)
        observe(x)

    assert_sound(labelled(use))


def test_new_data_gives_new_blocks():
    model = labelled(lambda z, mu: observe(mu[z] * z[pm.Data("partner", np.arange(N))]))
    assert colours(assert_sound(model)) == 1
    pm.set_data({"partner": np.arange(N)[::-1]}, model)
    assert colours(assert_sound(model)) == 2


def test_an_index_that_is_another_unknown_may_point_anywhere():
    with pm.Model() as model:
        z, pick = pm.Bernoulli("z", 0.5, shape=N), pm.DiscreteUniform("pick", 0, N - 1, shape=N)
        observe(z * z[pick])
    (labels, picks, *_), _ = planned(model)
    assert (colours(labels), colours(picks)) == (None, 1)


def test_supports_come_from_the_density():
    def custom(value, top):
        return pt.switch((value >= 2) & (value < top), -value * 0.1, -np.inf)

    with pm.Model(coords={"unit": range(4), "kind": range(K)}) as model:
        top = pm.Data("top", 9)
        first = pm.DiscreteUniform("first", -3, top)
        pm.DiscreteUniform("second", first + 1, 20)
        pm.Binomial("binomial", [4, 7], pm.Beta("p", 1, 1))
        pm.Truncated("truncated", pm.Poisson.dist(3), lower=1, upper=top - 1)
        pm.CustomDist("custom", top, logp=custom, dtype="int64", initval=3)
        pm.OrderedLogistic("ordered", eta=0.0, cutpoints=[-1.0, 0.0, 1.0], compute_p=False)
        pmd.Categorical(
            "named",
            pmd.Dirichlet("w", pmd.as_xtensor(np.ones(K), dims=("kind",)), core_dims="kind"),
            core_dims="kind",
            dims="unit",
        )
        with pytest.warns(pm.exceptions.ImputationWarning):
            pm.Binomial("gaps", 5, 0.5, observed=[1, np.nan, np.nan])
        pm.Binomial("thinned", pm.Poisson("count", 4), 0.5)
    names = [value.name for value in model.discrete_value_vars]
    blocks = {names[block.parts[0]]: block for block in planned(model)[0]}
    bounds = {name: np.minimum(block.bounds[0], 1e9).tolist() for name, block in blocks.items()}
    assert bounds == {
        "first": [-3, 9],
        "second": [-2, 20],
        "binomial": [0, 7],
        "truncated": [1, 8],
        "custom": [2, 8],
        "ordered": [0, 3],
        "named": [0, 2],
        "gaps_unobserved": [0, 5],
        "count": [-(2.0**63), 1e9],
        "thinned": [0, 1e9],
    }
    assert colours(blocks["named"]) == colours(blocks["gaps_unobserved"]) == 1


def test_rows_with_fixed_sums_are_groups_that_move_together():
    with pm.Model() as model:
        pm.DirichletMultinomial("z", 9, np.ones(K), shape=(2, K))
    (block,), _ = planned(model)
    assert block.ties.group.tolist() == [0, 0, 0, 1, 1, 1]
    assert colours(block) == 1


def test_sites_that_no_move_can_change_are_refused():
    with pm.Model() as model:
        table = pm.Multinomial("table", 4, [0.5, 0.5], shape=(2, 2))
        penalise(pt.switch(pt.eq(table.sum(0), 4), 0, -np.inf))
    with pytest.raises(ModelError, match="'table' is bound by several equations"):
        planned(model)
