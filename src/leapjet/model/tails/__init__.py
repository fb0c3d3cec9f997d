"""This package makes log CDFs, log survivals and the masses of intervals right in the far tails.

PyMC derives a density as ever. Its formulas for these are then recognised in the graph, wherever
they came from, and stable ones take their place in a copy.
"""

from collections.abc import Sequence

import pymc as pm
from pytensor.graph.basic import Variable

from leapjet.backend.upstream.pymc import DISTRIBUTION_MODULES
from leapjet.backend.upstream.pytensor import RANDOM_VARIABLES_MODULE
from leapjet.model.tails.rewrite import Rewrite

_PLAIN_MODULES = (RANDOM_VARIABLES_MODULE, *DISTRIBUTION_MODULES)


def with_stable_tails(terms: Sequence[Variable], owners: Sequence[Variable]) -> list[Variable]:
    """Rewrite the terms of `owners`, which are a model's random variables and potentials."""
    chosen = [term for term, owner in zip(terms, owners, strict=True) if _may_have_tails(owner)]
    rewrite = Rewrite(chosen)
    return [rewrite.stable(term) for term in terms]


def _may_have_tails(owner: Variable) -> bool:
    """Tell whether it is more than a plain distribution, whose density is left as it is."""
    op = owner.owner and owner.owner.op
    is_plain = type(op).__module__ in _PLAIN_MODULES
    return not is_plain or isinstance(op, pm.TruncatedNormal | pm.Categorical | pm.Multinomial)
