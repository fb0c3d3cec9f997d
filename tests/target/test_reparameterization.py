"""The density in learnt coordinates is PyMC's, with the Jacobian, whatever has been learnt."""

from functools import partial

import jax
import numpy as np
import pytest

from leapjet.inference.reparameterization.latent import GaussianSite
from leapjet.inference.warmup.coordinates import CoordinateAdaptation
from leapjet.inference.warmup.mass_matrix import WindowDraws
from leapjet.target.transport import Transport
from tests import oracle
from tests.models import hierarchies

QUICK = ("nested", "basis", "factor_first", "walk", "beta", "with_scaled_slopes")
STEP = 1e-6


def cases(names):
    return [pytest.param(n, marks=[] if n in QUICK else [pytest.mark.exhaustive]) for n in names]


def arbitrary(latent, rng):
    a, b, cross = (rng.normal(size=part.shape) for part in latent.unused()[1:])
    return GaussianSite(np.True_, a @ a.mT if latent.has_blocks else a**2, b, cross)


def evaluator(target):
    @jax.jit
    def evaluate(arguments, sites, position):
        return target.code.functions(arguments).evaluate(sites, (), position)

    def on_host(sites, position):
        with target.precision.scope():
            return jax.device_get(evaluate(target.arguments, sites, position))

    return on_host


@pytest.mark.parametrize("name", hierarchies.FORMS)
@pytest.mark.quick_every(3)
def test_each_kind_of_hierarchy_is_found(name):
    code = oracle.target_of(hierarchies.build(name)).code.latents
    forms = [each.form for each in code.latents.learner.latents if "x" in each.name] if code else []
    assert forms == [form for form in [hierarchies.FORMS[name]] if form]


@pytest.mark.parametrize("name", cases(name for name, form in hierarchies.FORMS.items() if form))
@pytest.mark.quick_every(3)
def test_any_site_gives_an_exact_change_of_variables(name):
    model, rng = hierarchies.build(name), np.random.default_rng(0)
    target = oracle.target_of(model)
    evaluate, coordinates = evaluator(target), target.coordinates
    sites = tuple(arbitrary(each, rng) for each in target.code.latents.latents.learner.latents)
    position = rng.uniform(-0.7, 0.7, coordinates.size)
    found = evaluate(sites, position)

    def derivative(read):
        pairs = [[evaluate(sites, position + sign * step) for sign in (1, -1)] for step in steps]
        return np.array([(read(up) - read(down)) / (2 * STEP) for up, down in pairs])

    steps = STEP * np.eye(coordinates.size)
    values = coordinates.to_model(found.model.position, ())
    logp, _ = oracle.reference(model)(dict(zip(coordinates.names, values, strict=True)))
    np.testing.assert_allclose(found.logp, logp, rtol=1e-6)
    log_jacobian = np.linalg.slogdet(derivative(lambda each: each.model.position))[1]
    np.testing.assert_allclose(found.compensation, log_jacobian, atol=1e-5)
    gradient = derivative(lambda each: each.logp + each.compensation)
    np.testing.assert_allclose(found.gradient, gradient, 1e-5, 1e-5)

    back = Transport(target)(*(part[None, None] for part in found.model), sites)
    for part, expected in zip(back, (position, found.gradient, found.compensation), strict=False):
        np.testing.assert_allclose(part[0, 0], expected, 1e-7, 1e-7)


@pytest.mark.parametrize("name", cases(["walk", "cumulative_sum", "student_rows"]))
def test_the_form_for_a_gpu_gives_the_same(name):
    target, rng = oracle.target_of(hierarchies.build(name)), np.random.default_rng(0)
    latents = target.code.latents.latents.learner.latents
    position = rng.uniform(-0.7, 0.7, target.coordinates.size)

    @partial(jax.jit, static_argnums=0)
    def both(parallel, sites):
        functions = target.code.functions(target.arguments)
        maps = functions.reparameterization._replace(parallel=parallel)
        found = functions._replace(reparameterization=maps).evaluate(sites, (), position)
        return found, maps.transport(sites, *(part[None] for part in found.model), 1)

    for used in (np.True_, np.False_):
        sites = tuple(arbitrary(each, rng)._replace(used=used) for each in latents)
        with target.precision.scope():
            results = both(True, sites), both(False, sites)
        jax.tree.map(
            partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-11), *jax.device_get(results)
        )


@pytest.mark.parametrize("name", cases(hierarchies.NORMAL))
def test_under_a_normal_likelihood_the_learnt_coordinates_are_standard_normal(name):
    """Their gradient is then minus their value, at any values of the parents."""
    target, rng = oracle.target_of(hierarchies.build(name)), np.random.default_rng(0)
    learner = target.code.latents.latents.learner
    adaptation = CoordinateAdaptation(learner, Transport(target))
    positions = rng.normal(0, 0.7, (2, 40, target.coordinates.size))
    places = [
        target.coordinates.entries(latent.number)
        for latent in learner.latents
        if latent.name != "factor" and not latent.effects
    ]
    # A parent's site is exact only at one scale of its child.
    if name == "nested":
        positions[..., places[1].start - 1] = 0
    if name.endswith("slopes"):
        positions[..., 1] = 0
    gradients = np.apply_along_axis(lambda x: target.logdensity_and_grad(x)[1], -1, positions)
    draws = WindowDraws(positions, gradients, np.zeros((2, 40)))
    learnt = adaptation.learnt(draws, adaptation.init({}))
    every = {name: each._replace(used=True) for name, each in learnt.items()}
    found = adaptation.transported(draws, every)
    # The ridge of the regression within a block leaves an error of some parts in a thousand.
    for entries in places:
        np.testing.assert_allclose(
            found.gradient[..., entries], -found.position[..., entries], 1e-2, 1e-2
        )


@pytest.mark.parametrize("name", ["beside_an_intercept", *cases(["centred", "offset"])])
def test_the_intercept_of_equal_groups_is_standard_normal_at_every_scale(name):
    target, rng = oracle.target_of(hierarchies.build(name)), np.random.default_rng(0)
    adaptation = CoordinateAdaptation(target.code.latents.latents.learner, Transport(target))
    positions = rng.normal(0, 1.5, (2, 40, target.coordinates.size))
    gradients = np.apply_along_axis(lambda x: target.logdensity_and_grad(x)[1], -1, positions)
    draws = WindowDraws(positions, gradients, np.zeros((2, 40)))
    learnt = adaptation.learnt(draws, adaptation.init({}))
    found = adaptation.transported(draws, {n: s._replace(used=True) for n, s in learnt.items()})
    # The weights are found by a fixed number of rounds, which leaves some parts in a hundred.
    np.testing.assert_allclose(found.gradient[..., 0], -found.position[..., 0], 0.05, 0.05)


def test_a_site_that_was_stored_without_siblings_keeps_its_coordinates():
    target, rng = oracle.target_of(hierarchies.build("with_slopes")), np.random.default_rng(0)
    learner = target.code.latents.latents.learner
    (latent,) = (each for each in learner.latents if each.siblings)
    stored = arbitrary(latent._replace(siblings=()), rng)
    position = rng.normal(size=target.coordinates.size)
    found = evaluator(target)(learner.listed({"x": stored}), position).model.position
    # The map takes in the shift of the likelihood too.
    m, variance, entries = position[0] - 0.4, np.exp(2 * position[1]), slice(2, 6)
    precision = 1 / variance + stored.a
    centre = (m / variance + stored.b) / precision
    position[entries] = centre + position[entries] / np.sqrt(precision) - m
    np.testing.assert_allclose(found, position)
