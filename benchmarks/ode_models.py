"""Models whose cost is an ordinary differential equation, written with `pm.ode`."""

import numpy as np
import pymc as pm
from scipy.integrate import odeint


def predator_prey():
    """Lotka and Volterra's two species, counted for 20 years, from unknown first numbers."""

    def change(y, t, p):
        return [(p[0] - p[1] * y[1]) * y[0], (p[3] * y[0] - p[2]) * y[1]]

    years = np.arange(1.0, 21)
    truth = odeint(change, [30.0, 5], np.r_[0, years], args=([0.6, 0.03, 0.8, 0.025],))[1:]
    counts = np.random.default_rng(31).lognormal(np.log(truth), 0.2)
    system = pm.ode.DifferentialEquation(change, years, n_states=2, n_theta=4)
    with pm.Model() as model:
        rates = pm.LogNormal("rates", np.log([0.7, 0.03, 0.7, 0.03]), 0.3)
        first = pm.LogNormal("first", np.log([25, 6]), 0.5)
        noise = pm.HalfNormal("noise", 0.5, shape=2)
        pm.LogNormal("counts", pm.math.log(system(y0=first, theta=rates)), noise, observed=counts)
    return model


def epidemic():
    """The susceptible, exposed and ill shares of a town, with 40 daily counts of the ill."""

    def change(y, t, p):
        infections, onsets = p[0] * y[0] * y[2], p[1] * y[1]
        return [-infections, infections - onsets, onsets - p[2] * y[2]]

    days, people = np.arange(1.0, 41), 5000
    truth = odeint(change, [0.998, 0, 0.002], np.r_[0, days], args=([1.1, 0.4, 0.3],))[1:]
    ill = np.random.default_rng(32).negative_binomial(30, 30 / (30 + people * truth[:, 2]))
    system = pm.ode.DifferentialEquation(change, days, n_states=3, n_theta=3)
    with pm.Model() as model:
        rates = pm.LogNormal("rates", np.log([1, 0.4, 0.3]), [0.5, 0.2, 0.5])
        seed = pm.Beta("seed", 2, 600)
        shares = system(y0=[1 - seed, 0.0, seed], theta=rates)
        expected = pm.Deterministic("expected", people * shares[:, 2])
        pm.NegativeBinomial("ill", expected, pm.Gamma("dispersion", 2, 0.1), observed=ill)
    return model


ODE = {fn.__name__: fn for fn in (predator_prey, epidemic)}
