"""Non-identifiability: find variables of which only a sum, product or the like is identified.

An entry that mixes badly is regressed on other terms, as they are and as logarithms. It lies on a
ridge if what is left is far narrower than the entry itself, and mixes well.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leapjet.errors import quoted
from leapjet.options.diagnostics import RIDGES
from leapjet.results.diagnostics import correlations, rhat_and_ess
from leapjet.results.unknowns import Entry, Unknowns

"""The most that a ridge's width may be, as a share of its length."""
"""Beside separate modes, a factor whose logarithm varies less than this is the lesser trouble."""
"""Every entry of a vector up to this size is tried as a partner."""


class Term(NamedTuple):
    """An entry, or the mean or the spread of a whole vector, as (chain, draw)."""

    name: str
    text: str
    draws: np.ndarray


class Ridge(NamedTuple):
    """Terms whose weighted sum is narrow. For a product, the terms are logarithms."""

    terms: list[Term]
    weights: np.ndarray
    product: bool
    width: float
    """As a share of the first term's standard deviation within a chain."""
    entry_by_entry: bool = False

    @property
    def names(self) -> list[str]:
        """The variables that take part."""
        return list(dict.fromkeys(term.name for term in self.terms))

    @property
    def plain(self) -> bool:
        """Whether every weight is 1 or -1."""
        return bool((np.abs(self.weights) == 1).all())


def find_ridges(
    unknowns: Unknowns, poor: list[Entry], separate: list[str], deep: bool
) -> list[Ridge]:
    """Look for ridges through the `poor` entries, of which the worst comes first.

    Variables in `separate` modes are tried for products only, whose signs make such modes. Unless
    the trees are `deep`, a ridge must mix better than its entry to be blamed.
    """
    poor = [entry for entry in poor if entry.name in unknowns.continuous]
    worst = {entry.name: entry for entry in reversed(poor)}
    names = [*dict.fromkeys(entry.name for entry in poor)]
    starts = [worst[name] for name in names[: RIDGES.most_starts]]
    search, ridges = _Search(unknowns, poor, deep), list[Ridge]()
    # The entries of a vector that shifts against an intercept also follow each other.
    for start in sorted(starts, key=lambda entry: unknowns.size(entry.name) > 1):
        if not any(start.name in ridge.names for ridge in ridges):
            kinds = [False, True]
            if start.name in separate:
                kinds = [True] if _length(np.log(np.abs(start.draws))) > RIDGES.curved else []
            found = [ridge for product in kinds if (ridge := search.through(start, product))]
            ridges += sorted(found, key=_cost)[:1]
    return ridges


def _cost(ridge: Ridge) -> float:
    """Favour the simpler account, as over a short stretch a product and a sum fit equally well."""
    return ridge.width * (1.25 if ridge.product else 1 if ridge.plain else 4)


def explain_ridge(ridge: Ridge, reparameterize: bool) -> str:
    """Say which combination is identified, and what to do."""
    signs = (" * ", " / ") if ridge.product else (" + ", " - ")
    formula = ridge.terms[0].text + "".join(
        signs[int(weight < 0)] + f"{abs(weight):.3g} * " * int(abs(weight) != 1) + term.text
        for term, weight in zip(ridge.terms[1:], ridge.weights[1:], strict=True)
    )
    kinds = ("product", "ratio") if ridge.product else ("sum", "difference")
    kind = kinds[int(ridge.weights.min() < 0)] if ridge.plain else "combination"
    vectors = [term.name for term in ridge.terms if not term.text.startswith("'")]
    advice = "Drop or fix one of the terms, or give one a tighter prior."
    if vectors and not ridge.product:
        advice = f"Make {quoted(vectors)} sum to zero, with pm.ZeroSumNormal, or drop a term."
    elif vectors:
        remedy = "write them centred" if reparameterize else "leave `reparameterize=True` on"
        advice += f" If these are non-centred effects, {remedy}."
    elif not ridge.plain:
        advice = f"Centre the predictors, and look for collinear ones. {advice}"
    return (
        f"The posterior has a ridge in {quoted(ridge.names)}: only the {kind} {formula} is well "
        f"identified{', and likewise entry by entry' * ridge.entry_by_entry}. The chains move "
        f"slowly along it. {advice}"
    )


class _Search:
    """The terms that ridges are made of, each read once."""

    def __init__(self, unknowns: Unknowns, poor: list[Entry], deep: bool) -> None:
        self.unknowns, self.deep = unknowns, deep
        listed = [entry.name for entry in poor] + sorted(unknowns.continuous, key=unknowns.size)
        self.names = list(dict.fromkeys(listed))[: RIDGES.most_terms]

    @cached_property
    def wholes(self) -> dict[str, tuple[Term, Term]]:
        """For each variable, the term that stands for it in a sum, and the one in a product."""
        return {name: self._whole(name) for name in self.names}

    @cached_property
    def entries(self) -> list[Term]:
        """The entries of scalars and short vectors."""
        sizes = {name: self.unknowns.size(name) for name in self.names}
        places = [
            (name, i) for name, size in sizes.items() if size <= RIDGES.short for i in range(size)
        ]
        return [self._term(self.unknowns.entry(*place)) for place in places[: RIDGES.most_terms]]

    def through(self, start: Entry, product: bool) -> Ridge | None:
        """Find the simplest ridge: between whole variables, entry by entry, or between entries."""
        own, whole = self._term(start), self.wholes[start.name][product]
        others = [n for n in self.names if n != start.name and not self._tied(n, start.name)]
        wholes = [self.wholes[name][product] for name in others]
        (together,) = correlations(_scaled(own, product)[None], _scaled(whole, product))
        if together < 0.9 and (ridge := self._between_twins(start, others, product)):
            return ridge
        if ridge := self._fitted(whole, wholes, product, plain=True):
            return ridge
        if self.unknowns.size(start.name) > RIDGES.short:
            return None
        if not self._tied(start.name, start.name):
            others.append(start.name)
        entries = [term for term in self.entries if term.name in others and term.text != own.text]
        summaries = [term for term in wholes if self.unknowns.size(term.name) > 1]
        return self._fitted(own, entries + summaries, product, plain=product)

    def _between_twins(self, start: Entry, others: list[str], product: bool) -> Ridge | None:
        variables, size = self.unknowns.variables, self.unknowns.size(start.name)
        twins = [name for name in others if variables[name].shape == variables[start.name].shape]

        def at(position: int, names: list[str]) -> Ridge | None:
            own, *rest = (self._term(self.unknowns.entry(name, position)) for name in names)
            return self._fitted(own, rest, product, plain=True)

        ridge = at(start.position, [start.name, *twins[: RIDGES.short]]) if twins else None
        if not ridge:
            return None
        positions = {0, size // 2, size - 1} - {start.position}
        return ridge._replace(entry_by_entry=any(at(i, ridge.names) for i in positions))

    def _tied(self, one: str, other: str) -> bool:
        """Tell whether the priors alone could make two variables move together."""
        parents = self.unknowns.parents
        return one in parents[other] or other in parents[one] or bool(parents[one] & parents[other])

    def _fitted(self, own: Term, pool: list[Term], product: bool, plain: bool) -> Ridge | None:
        """Regress a term on a pool. A `plain` ridge has no weights but 1 and -1."""
        draws = _scaled(own, product)
        length = _length(draws)
        if not 0 < length < np.inf:
            return None
        pool = [term for term in pool if np.isfinite(_scaled(term, product)).all()]
        rows = np.array([_scaled(term, product).ravel() for term in (own, *pool)])
        rows -= rows.mean(axis=1, keepdims=True)
        for chosen, weights in _regressions(rows):
            weights = np.where(np.abs(np.abs(weights) - 1) < 0.1, np.sign(weights), weights)
            across = (weights @ rows[chosen]).reshape(draws.shape)
            # Several free weights would also fit a stretch of a curved ridge, and explain nothing.
            simple = (np.abs(weights) == 1).all() or (not plain and len(weights) == 2)
            if not simple or across.std() > RIDGES.narrow * length:
                continue
            rhat, ess = rhat_and_ess(np.array([across, own.draws]))
            if rhat[0] < RIDGES.settled_rhat and (self.deep or ess[0] > 2 * ess[1]):
                terms = [(own, *pool)[i] for i in chosen]
                return Ridge(terms, weights, product, across.std() / length)
        return None

    def _term(self, entry: Entry) -> Term:
        return Term(entry.name, self.unknowns.label(entry), entry.draws)

    def _whole(self, name: str) -> tuple[Term, Term]:
        size = self.unknowns.size(name)
        if size == 1:
            term = self._term(self.unknowns.entry(name, 0))
            return term, term
        sums = np.zeros((2, *self.unknowns.variables[name].shape[:2]))
        for block in self.unknowns.blocks(name):
            sums += block.sum(axis=0, dtype=float), np.square(block, dtype=float).sum(axis=0)
        mean, squares = sums / size
        spread = np.sqrt(squares - mean**2)
        return Term(name, f"mean('{name}')", mean), Term(name, f"sd('{name}')", spread)


def _scaled(term: Term, product: bool) -> np.ndarray:
    return np.log(np.abs(term.draws)) if product else term.draws


def _length(draws: np.ndarray) -> float:
    return np.sqrt(draws.var(axis=1).mean())


def _regressions(rows: np.ndarray) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yield ever more of the centred rows, with the weights that best cancel the first of them."""
    left, chosen = rows.copy(), [0]
    for _ in range(RIDGES.most_partners):
        gains = np.abs(correlations(left, left[0]))
        gains[chosen] = 0
        if not gains.any():
            return
        chosen = [*chosen, int(gains.argmax())]
        newest = left[chosen[-1]].copy()
        left -= np.outer(left @ newest / (newest @ newest), newest)
        slopes = np.linalg.lstsq(rows[chosen[1:]].T, rows[0])[0]
        weights = np.array([1, *-slopes])
        # Slow chains correlate by chance, so an early choice may prove idle.
        needed = np.abs(weights) * rows[chosen].std(axis=1) > left[0].std() / 2
        if needed[0] and needed[1:].any():
            yield np.array(chosen)[needed].tolist(), weights[needed]
