"""Coordinates that are learnt in warm-up, in which a hierarchy has no funnel.

A variable `x` with the prior `N(m, s^2)`, where `m` and `s` depend on other unknowns, makes a
funnel as it stands if its data are weak, and as `(x - m) / s` if they are strong. A Gaussian
site, `exp(b x - a x^2 / 2)`, approximates all terms of the density that lie downstream of `x`, as
in expectation propagation. The sampler then moves `u`, where

    p = 1 / s^2 + a,    x = (m / s^2 + b) / p + u / sqrt(p).

If the site is right, `u` is a standard normal whatever `m` and `s` are. Any `a >= 0` and `b`
give a change of variables with a known Jacobian, so a poor estimate costs time and nothing else.
The nearest papers are Kleppe (2019) and Gorinova, Moore and Hoffman (2020).
"""
