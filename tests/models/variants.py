"""More models of the kinds in the other files, each written by another route."""

import warnings
from functools import partial

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytensor.xtensor as px
import scipy.sparse
import scipy.special
from pymc.exceptions import ImputationWarning
from pymc.pytensorf import collect_default_updates
from pytensor.graph import graph_replace
from pytensor.scan.utils import until
from pytensor.tensor.optimize import minimize, root

CASES = {}
scan = partial(pytensor.scan, return_updates=False)
RING = np.roll(np.eye(6), 1, axis=0) + np.roll(np.eye(6), -1, axis=0)


def case(body):
    """`body(rng)` fills a model. What it returns, if anything, is the mean of normal readings."""

    def build():
        rng = np.random.default_rng(list(body.__name__.encode()))
        coords = {"row": range(6), "group": list("abc"), "lag": range(2)}
        with pm.Model(coords=coords) as model, warnings.catch_warnings():
            warnings.simplefilter("ignore", ImputationWarning)
            if (mean := body(rng)) is not None:
                pm.Normal("y", mean, 1.0, observed=rng.normal(size=6))
        return model

    CASES[body.__name__] = build
    return body


def positive(name, **options):
    return pm.LogNormal(name, 0.0, 0.3, **options)


# Shapes from data


@case
def groups_counted_from_an_index(rng):
    index = pm.Data("index", np.array([0, 2, 1, 2, 0, 2]))
    effect = pm.Normal("effect", shape=(index.max() + 1,))
    return (effect / pt.bincount(index))[index] + pt.extra_ops.to_one_hot(index, 3) @ effect


@case
def levels_found_by_unique(rng):
    levels, codes = pt.unique(pm.Data("dose", [5.0, 1, 5, 9, 1, 1]), return_inverse=True)
    return pm.Normal("effect", shape=levels.shape).cumsum()[codes]


@case
def season_tiled_to_the_data(rng):
    t, period = pm.Data("t", np.arange(6)), pm.Data("period", np.int64(4))
    season = pm.Normal("season", shape=(period,))
    return (
        pt.tile(season, t.shape[0] // period + 1)[: t.shape[0]] + pt.roll(season, period - 1)[t % 4]
    )


@case
def loadings_filled_by_triangle(rng):
    size = pm.modelcontext(None).dim_lengths["group"]
    entries = pm.Normal("entries", shape=(size * (size + 1) // 2,))
    loadings = pt.zeros((size, size))[pt.tril_indices(size)].set(entries)
    return pt.linspace(0, loadings[1, 0], 2 * size) + (loadings + pt.eye(size))[1:].flatten()


@case
def pieces_found_by_searchsorted(rng):
    knots = pm.Normal("knots", [-0.5, 0.5], 0.2, transform=pm.distributions.transforms.ordered)
    x = pm.Data("x", np.linspace(-1.3, 1.2, 6))
    return pm.Normal("slopes", shape=3)[pt.searchsorted(knots, x)] * (x - knots[0])


@case
def residuals_trimmed_by_size(rng):
    residuals = pm.Data("x", rng.normal(size=9)) - pm.Normal("centre")
    kept = residuals[abs(residuals) < 1]
    pm.Potential("fit", -pt.sum(kept**2) - (9 - kept.shape[0]) - pt.sort(residuals)[-2:].sum())


@case
def risk_sets_of_a_cox_model(rng):
    time, event = pm.Data("time", rng.gamma(2, size=8)), pm.Data("event", np.arange(8) % 3 > 0)
    order = pt.argsort(-time)
    score = (pm.Data("x", rng.normal(size=(8, 2))) @ pm.Normal("beta", shape=2))[order]
    pm.Potential("fit", (score - pt.log(pt.exp(score).cumsum()))[event[order].nonzero()].sum())


@case
def gaps_in_vectors(rng):
    readings = rng.normal(size=(4, 3))
    readings[[0, 2], [1, 2]] = np.nan
    chol, _, _ = pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("readings", pm.Normal("mean", shape=3), chol=chol, observed=readings)


@case
def gaps_in_counts(rng):
    counts = np.ma.masked_equal([3, -1, 0, 4, -1, 2], -1)
    return pm.Normal("slope") * pm.Poisson("counts", positive("rate"), observed=counts)


# Gaussian processes and linear algebra


@case
def latent_matern_process(rng):
    kernel = pm.gp.cov.Matern32(2, ls=positive("ls", shape=2)) + pm.gp.cov.Linear(2, c=0.1)
    return pm.gp.TP(scale_func=kernel, nu=4 + positive("nu")).prior("f", rng.normal(size=(6, 2)))


@case
def inducing_points(rng):
    gp = pm.gp.MarginalApprox(
        cov_func=pm.gp.cov.RatQuad(1, positive("a"), positive("ls")), approx="FITC"
    )
    x, knots = rng.normal(size=(8, 1)), pm.Normal("knots", [-1, 0, 1], 0.2)[:, None]
    gp.marginal_likelihood("y", x, knots, rng.normal(size=8), positive("noise"))


@case
def kronecker_process(rng):
    kernels = [pm.gp.cov.ExpQuad(1, positive("ls")), pm.gp.cov.Exponential(1, positive("reach"))]
    axes = [np.arange(2.0)[:, None], np.array([[0.0], [0.7], [2.0]])]
    return pm.gp.LatentKron(cov_funcs=kernels).prior("f", axes)


@case
def coregional_process(rng):
    mixing = pm.Normal("mixing", 0.5, shape=(2, 1))
    kernel = pm.gp.cov.Coregion(2, W=mixing, kappa=positive("kappa", shape=2), active_dims=[1])
    kernel *= pm.gp.cov.ExpQuad(2, positive("ls"), active_dims=[0])
    x = pm.Data("x", np.column_stack([rng.normal(size=6), np.arange(6) % 2]))
    pm.gp.Marginal(cov_func=kernel).marginal_likelihood(
        "y", x, rng.normal(size=6), positive("noise")
    )


@case
def spatial_lag(rng):
    spread = pt.eye(6) - pm.Uniform("rho", -0.4, 0.5) * pm.Data("neighbours", RING)
    pm.Potential("volume", pt.log(pt.linalg.det(spread)))
    return pt.linalg.solve(spread, pm.Normal("shock", shape=6))


@case
def sparse_car(rng):
    neighbours = scipy.sparse.csr_matrix(RING)
    return pm.CAR("field", np.zeros(6), neighbours, pm.Beta("alpha", 2, 2), positive("tau"))


@case
def sparse_smoothing(rng):
    weights = pytensor.shared(scipy.sparse.csc_matrix(RING), name="weights")
    field = pm.Normal("field", shape=(6, 1))
    return pytensor.sparse.structured_dot(weights * positive("scale"), field)[:, 0]


@case
def compartments_by_expm(rng):
    flow = positive("flow", shape=2)
    rates = pt.stacklists([[-flow[0], 0], [flow[0], -flow[1]]])
    return pt.linalg.expm(pm.Data("t", np.linspace(0, 9, 6))[:, None, None] * rates)[:, 1, 0]


@case
def equilibrium_by_root(rng):
    supply, prices = positive("supply", shape=2), pt.vector("prices", shape=(2,))
    solution, _ = root(pt.exp(-prices) + 0.2 * prices[::-1] - supply * prices, prices)
    return pt.repeat(graph_replace(solution, {prices: pt.ones(2)}), 3)


@case
def choice_by_minimize(rng):
    target, effort = pm.Normal("target", 0.3), pt.scalar("effort")
    cost = pt.cosh(effort - target) + pm.Data("price", 0.4) * effort**2
    best, _ = minimize(cost, effort, optimizer_kwargs={"tol": 1e-12})
    return graph_replace(best, {effort: pt.zeros(())})


# Special functions


@case
def matern_of_any_order(rng):
    distance = np.linspace(0.2, 3, 6) / positive("length")
    return distance**1.3 * pt.kv(1.3, distance) + pt.iv(2, distance) * pt.j0(distance)


@case
def copula_with_beta_margins(rng):
    z = pm.Normal("z", 0.2, shape=6)
    return pt.betaincinv(2.0, 3.0, pm.math.invprobit(z)) + pt.gammaincinv(2.0, pt.sigmoid(z))


@case
def censored_counts(rng):
    counts = pm.NegativeBinomial.dist(mu=3 * positive("mean"), alpha=positive("alpha"))
    pm.Censored("counts", counts, None, 4, observed=[0, 4, 2, 4])
    pm.Truncated("hits", pm.Binomial.dist(9, pm.Beta("p", 2, 2)), lower=1, observed=[1, 5])


@case
def interval_censored_times(rng):
    low = rng.gamma(2, size=5)
    times = [pm.Wald.dist(positive("mu"), positive("lam")), pm.InverseGamma.dist(positive("a"), 2)]
    for i, time in enumerate(times):
        pm.Potential(f"fit{i}", pm.math.logdiffexp(pm.logcdf(time, low + 1), pm.logcdf(time, low)))


@case
def derived_densities(rng):
    def largest(scale, size):
        return pt.max(pm.Gamma.dist(2, scale, size=4))

    def rounded(scale, size):
        return pt.round(pm.Normal.dist(0, scale, size=size))

    scale = positive("scale")
    pm.CustomDist("record", scale, dist=largest, observed=np.float64(3.1))
    pm.CustomDist("rounded", scale, dist=rounded, observed=np.array([-1.0, 0, 2]))


# Scans


@case
def kalman_filter(rng):
    def step(y, seen, mean, cov, move, noise):
        mean, cov = move @ mean, move @ cov @ move.T + 0.1 * pt.eye(2)
        total = cov + noise * pt.eye(2)
        gain = seen * pt.linalg.solve(total, cov, assume_a="pos").T
        fit = seen * pm.logp(pm.MvNormal.dist(mean, total), y)
        return mean + gain @ (y - mean), cov - gain @ cov, fit

    data = [pm.Data("readings", rng.normal(size=(6, 2))), pm.Data("seen", np.arange(6) % 4 > 0)]
    parameters = [pm.Normal("move", 0.2, 0.3, shape=(2, 2)), positive("noise")]
    pm.Potential("fit", scan(step, data, [pt.zeros(2), pt.eye(2), None], parameters)[2])


@case
def reinforcement_learning(rng):
    def learn(action, reward, values, rate):
        return values[action].inc(rate * (reward - values[action]))

    actions = pm.Data("actions", rng.integers(2, size=40))
    rewards = pt.as_tensor(rng.integers(2, size=40))
    values = scan(learn, [actions, rewards], pt.zeros(2), pm.Beta("rate", 2, 2))
    pm.Categorical("choices", logit_p=positive("greed") * values[:-1], observed=actions[1:])


@case
def renewal_equation(rng):
    def infect(t, growth, cases, delays):
        return cases[t].set(growth * (cases[t - 3 : t][::-1] @ delays))

    seeded = pt.zeros(9)[:3].set(positive("seed"))
    sequences = [pt.arange(3, 9), positive("growth", shape=6)]
    return scan(infect, sequences, seeded, pm.Dirichlet("delays", np.ones(3)))[-1, 3:]


@case
def hawkes_process(rng):
    def intensity(i, times, decay):
        return pt.exp(-decay * (times[i] - times[:i])).sum()

    times = pm.Data("times", rng.gamma(1, size=50).cumsum())
    excitement = scan(intensity, pt.arange(times.shape[0]), None, [times, positive("decay")])
    pm.Potential("fit", pt.log(positive("base") + excitement).sum() - excitement.sum())


@case
def ragged_subjects(rng):
    def subject(first, last, effect, readings):
        return pm.logp(pm.Normal.dist(effect, 1), readings[first:last]).sum()

    ends, readings = pm.Data("ends", [0, 2, 7, 8]), pm.Data("readings", rng.normal(size=8))
    pm.Potential(
        "fit", scan(subject, [ends[:-1], ends[1:], pm.Normal("effect", shape=3)], None, readings)
    )


@case
def observed_arma(rng):
    def series(rho, theta, sigma, size):
        def step(last, shock, rho, theta, sigma):
            mean = rho * last + theta * shock
            new = pm.Normal.dist(mean, sigma)
            return (new, new - mean), collect_default_updates([new])

        starts = [pt.zeros(()), pt.zeros(())]
        return pytensor.scan(step, None, starts, [rho, theta, sigma], n_steps=6)[0][0]

    parameters = pm.Normal("rho", 0.2), pm.Normal("theta", 0.1), positive("sigma")
    pm.CustomDist("series", *parameters, dist=series, observed=rng.normal(size=6))


@case
def newton_until_close(rng):
    def step(angle, mean, eccentricity):
        change = (angle - eccentricity * pt.sin(angle) - mean) / (1 - eccentricity * pt.cos(angle))
        return angle - change, until(abs(change).max() < 1e-12)

    mean = pm.Data("t", np.linspace(0.3, 5, 6)) + pm.Normal("phase", 0, 0.2)
    return pt.cos(scan(step, None, mean, [mean, pm.Beta("eccentricity", 2, 5)], n_steps=30)[-1])


@case
def batched_time_series(rng):
    start = pm.Normal.dist(shape=(2, 2))
    pm.AR("paths", pm.Normal("rho", 0.1, 0.3, shape=(2, 2)), init_dist=start, shape=(2, 6))
    pm.GARCH11(
        "returns", positive("omega", shape=2), 0.2, 0.3, 1.0, observed=rng.normal(size=(2, 6))
    )


# Python code


class Struve(pytensor.scalar.UnaryScalarOp):
    name = "Struve"

    def resolve_dtypes(self, dtypes):
        return ("float64",), ("float64",)

    def output_types(self, types):
        return [pytensor.scalar.float64]

    def impl(self, x):
        return scipy.special.struve(0, x)

    def pullback(self, inputs, outputs, cotangents):
        return [cotangents[0] * (2 / np.pi - StruveOfOrderOne()(*inputs))]


class StruveOfOrderOne(Struve):
    name = "StruveOfOrderOne"

    def impl(self, x):
        return scipy.special.struve(1, x)


@case
def python_scalar_op_in_a_scan(rng):
    struve = pt.elemwise.Elemwise(Struve())
    return scan(lambda level: struve(level) + 1, None, positive("start"), n_steps=6)


# Named dimensions


@case
def named_dims_softmax_regression(rng):
    x = pmd.Data("x", rng.normal(size=(6, 2)), dims=("row", "lag"))
    logits = x.dot(pmd.Normal("weights", dims=("group", "lag")), dim="lag")
    choice = pmd.Data("choice", np.arange(6) % 3, dims="row")
    pmd.Categorical("y", p=px.math.softmax(logits, dim="group"), core_dims="group", observed=choice)


@case
def named_dims_stack_and_concat(rng):
    cells = pmd.Normal("cells", dims=("group", "lag")).cumsum("group")
    shares = pmd.Dirichlet("shares", px.as_xtensor(np.ones(3), dims=("group",)), core_dims="group")
    joined = px.concat([cells.isel(lag=slice(1)), (shares * cells).isel(lag=slice(1, 2))], "lag")
    return joined.stack({"row": ("group", "lag")}).values
