"""The defaults are silently wrong no more often than plain NUTS on the plain graph.

With `pytest -s`, each kind prints its counts.
"""

from itertools import product

import numpy as np
import pytest

from leapjet.options.proposals import PROPOSALS
from tests.models.treacherous import KINDS, SIZES, fitted, posterior
from tests.oracle import target_of

SEEDS = 11


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_the_defaults_are_as_often_right_as_plain_nuts(kind):
    defaults, plain = [], []
    for size, seed in product(SIZES, range(SEEDS)):
        case = posterior(kind, size, seed)
        defaults.append(fitted(case, seed))
        plain.append(fitted(case, seed, kernel="nuts", optimize=False))
        assert target_of(case.model).cost >= PROPOSALS.least_cost
    ours, theirs = (np.array([fit.is_silently_wrong for fit in fits]) for fits in (defaults, plain))
    with_proposals = [fit for fit in defaults if fit.kernel != "nuts"]
    print(
        f"\n{kind}: of {len(ours)} posteriors, {ours.sum()} are silently wrong at the defaults and "
        f"{theirs.sum()} under plain NUTS; {len(with_proposals)} used proposals."
    )
    assert not any(fit.is_wrong for fit in with_proposals)
    # Rounding gives the two runs of NUTS other draws, so either may be the one to miss a tail. This
    # is McNemar's test, at two standard errors.
    assert ours.sum() - theirs.sum() <= 2 * np.sqrt((ours != theirs).sum())


@pytest.mark.parametrize(("kind", "size"), [("plateau", 12), ("shoulder", 3)])
def test_a_hidden_tail_is_left_to_nuts(kind, size):
    assert fitted(posterior(kind, size, 0), 0, draws=20).kernel == "nuts"
