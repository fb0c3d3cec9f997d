"""`Report`."""

import html
import textwrap
from dataclasses import dataclass, field


class Problem(str):
    """A message that names the user's variable and the way out."""

    kind: str
    """One of "data", "model", "unsupported", "callback", "precision" or "disagreement"."""
    fatal: bool
    """If not, the model still runs and is right, but more slowly."""

    def __new__(cls, message: str, kind: str = "model", fatal: bool = True) -> "Problem":
        problem = super().__new__(cls, message)
        problem.kind, problem.fatal = kind, fatal
        return problem


@dataclass(repr=False)
class Report:
    """The findings of `leapjet.check`, which makes it. Print it to read them.

    Attributes
    ----------
    platform
        The platform that the model was checked for.
    precision
        The precision that the model was checked in.
    problems
        Messages that name the variable and the way out. Each is a string with two attributes.
        Its `kind` is "data", "model", "unsupported", "callback", "precision" or "disagreement".
        If `fatal` is false, the model still runs and is right, but more slowly.
    notes
        What was compared, what could not be checked here, and which forward calls will not work.
    programs
        The StableHLO text of each program by name, as lowered for the platform.

    Examples
    --------
    >>> import pymc as pm, leapjet as lj
    >>> with pm.Model() as model:
    ...     effect = pm.Normal("effect", shape=2)
    ...     y = pm.Normal("y", effect[pm.Data("group", [1, 2])], observed=[0.3, 0.5])
    >>> report = lj.check(model)
    >>> report.ok, report.problems[0].kind
    (False, 'data')
    """

    platform: str
    precision: str
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    programs: dict[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether the model will run on the platform, and agree with PyMC.

        Returns
        -------
        bool
            True unless one of the `problems` is fatal. Reading it raises no error.

        Examples
        --------
        >>> import leapjet as lj
        >>> lj.Report("cpu", "float64", problems=[]).ok
        True
        """
        return not any(problem.fatal for problem in self.problems)

    def _verdict(self) -> str:
        verdict = "OK: the model runs" if self.ok else "Not OK: the model cannot be fitted"
        return f"{verdict} on {self.platform} in {self.precision} precision."

    def _items(self) -> list[tuple[str, str]]:
        problems = [(problem.kind.capitalize(), str(problem)) for problem in self.problems]
        return problems + [("Note", note) for note in self.notes]

    def __repr__(self) -> str:
        items = (
            textwrap.fill(f"- {label}: {text}", 88, subsequent_indent="  ", break_on_hyphens=False)
            for label, text in self._items()
        )
        return "\n".join([self._verdict(), *items])

    def _repr_html_(self) -> str:
        items = "".join(
            f"<li><b>{label}:</b> {html.escape(text)}</li>" for label, text in self._items()
        )
        # The class keeps a notebook from reading a name with dollar signs as mathematics.
        return f'<div class="tex2jax_ignore"><b>{self._verdict()}</b><ul>{items}</ul></div>'
