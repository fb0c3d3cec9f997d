"""`check`."""

import contextlib
import re
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from leapjet import arguments
from leapjet import config as requests
from leapjet.audit import agreement, apple, programs
from leapjet.audit.report import Problem, Report
from leapjet.backend import executables
from leapjet.backend.devices import resolve_device
from leapjet.backend.precision import FLOAT64, Precision, resolve_precision
from leapjet.errors import (
    ArgumentError,
    DataError,
    LeapjetError,
    PrecisionError,
    UnsupportedError,
    brief,
    quoted,
)
from leapjet.lowering.foreign import NoCallbacks
from leapjet.lowering.program import Bound
from leapjet.model.graphs import Graphs, resolve_model
from leapjet.model.starts import Point
from leapjet.pipeline.job import Job
from leapjet.target.flat import Layout
from leapjet.target.rounding import OTHERWISE

# For each platform, its name where JAX lowers for it.
_TARGETS = {"cpu": "cpu", "gpu": "cuda", "cuda": "cuda", "mps": "mps"}
_KINDS = {
    NoCallbacks: "callback",
    UnsupportedError: "unsupported",
    PrecisionError: "precision",
    DataError: "data",
}


@brief
def check(model: Any = None, *, platform: str | None = None, precision: str = "auto") -> Report:
    """Without sampling: will the model run there, at that precision, and agree with PyMC?

    `platform` is "cpu", "gpu" or "mps", by default that of JAX's default device. This machine need
    not have it: its programs are then lowered and read, and their arithmetic is run on the CPU.
    """
    graphs = Graphs(resolve_model(model))
    if platform is None:
        platform = resolve_device(None).platform
    else:
        arguments.choice("platform", platform, _TARGETS)
    policy = resolve_precision(precision, "gpu" if platform == "cuda" else platform)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*calls back to the host")
        return _Check(graphs, policy).finish()


class _Check:
    def __init__(self, graphs: Graphs, precision: Precision) -> None:
        self._graphs, self._precision = graphs, precision
        self._report = Report(precision.platform, precision.name)
        self._target = _TARGETS.get(precision.platform, precision.platform)
        self._points: list[Point] = []
        try:
            self._device = resolve_device(precision.platform)
        except ArgumentError:
            self._device = resolve_device("cpu")
            self._report.notes.append(
                f"This machine has no {precision.platform} device, so the programs were lowered "
                "for it, and their arithmetic was run on the CPU."
            )

    def finish(self) -> Report:
        if self._attempt(self._find_points):
            self._list_callbacks()
            self._attempt(self._fit)
            self._forward()
            self._attempt(self._compare)
        return self._report

    def _attempt(self, step: Callable[[], None]) -> bool:
        try:
            step()
        except LeapjetError as error:
            kind = next((name for cls, name in _KINDS.items() if isinstance(error, cls)), "model")
            if kind not in {problem.kind for problem in self._report.problems}:
                message = str(error)
                if kind == "unsupported" and self._points:
                    message = f"In {self._owners(lambda bound: False)}: {message}"
                self._report.problems.append(Problem(message, kind))
            return False
        return True

    def _find_points(self) -> None:
        self._points = agreement.usable_points(self._graphs)

    def _owners(self, has: Callable[[Bound], bool], precision: Precision | None = None) -> str:
        graphs, policy = self._graphs, precision or self._precision
        forms = Layout.of(graphs, self._points[0], policy).forms
        found = programs.owners(graphs, lambda graph: has(graphs.bind(graph, forms, policy)))
        return quoted(found) if found else "the model"

    def _list_callbacks(self) -> None:
        graphs, fatal = self._graphs, self._precision.platform == "mps"
        forms = Layout.of(graphs, self._points[0], FLOAT64).forms
        names = tuple(variable.name for variable in graphs.model.deterministics)
        found = list(graphs.bind(graphs.density(gradient=True), forms, FLOAT64).trace.callbacks)
        # A Deterministic that cannot be traced is reported with the fit.
        with contextlib.suppress(LeapjetError):
            found += graphs.bind(graphs.constrained(names), forms, FLOAT64).trace.callbacks
        if found:
            owners = self._owners(lambda bound: bool(bound.trace.callbacks), FLOAT64)
            effect = (
                "Apple's GPUs cannot call back to the host. Use device='cpu', or write it"
                if fatal
                else "Each evaluation calls back to the host, which is slow. Write it"
            )
            message = (
                f"{owners} uses Python code: {', '.join(dict.fromkeys(found))}. {effect} with "
                "PyTensor operations."
            )
            self._report.problems.append(Problem(message, "callback", fatal))

    def _fit(self) -> None:
        graphs, device, precision = self._graphs, self._device, self._precision
        request = requests.read(device=device, precision=precision)
        job = Job(graphs.model, request, np.random.SeedSequence(0))
        for name, lower in programs.of_fit(graphs, job, device, precision).items():
            if lacking := self._lower(name, lower):
                message = (
                    f"{self._owners(self._is_outside_profile)} needs {', '.join(lacking)}, which "
                    "Apple's GPUs lack. Use device='cpu'."
                )
                self._report.problems.append(Problem(message, "unsupported"))
                break
        job.fitting.verify()

    def _is_outside_profile(self, bound: Bound) -> bool:
        forms = [form for form in bound.trace.signature if form]  # type: ignore[attr-defined]

        def lower(platform: str) -> Any:
            with bound.precision.scope():
                operands = (bound.arguments, *forms)
                return executables.lower(bound.trace.call, operands, self._device, platform)

        return bool(self._lower(None, lower))

    def _lower(self, name: str | None, lower: programs.Lower) -> list[str]:
        """Keep the program's text, and give what the platform lacks for it."""
        try:
            text = lower(self._target).as_text()
        except NotImplementedError as error:
            missing = re.search(r"for primitive '(\w+)'", str(error))
            if isinstance(error, LeapjetError) or not missing:
                raise
            if self._target == "mps" and missing[1] not in apple.profile()[apple.OWN_LOWERING]:
                return [missing[1]]
            if name:
                note = f"The program '{name}' uses {missing[1]}, which only that device can lower."
                self._report.notes.append(note)
            return []
        if name:
            self._report.programs[name] = text
        return sorted(apple.outside_profile(text)) if self._target == "mps" else []

    def _forward(self) -> None:
        """A model that cannot be drawn from can still be fitted, so these give only notes."""
        found = programs.forward(self._graphs, self._points[0], self._device, self._precision)
        for name, lower in found.items():
            try:
                lacking = self._lower(name, lower)
                reason = lacking and f"It needs {', '.join(lacking)}. Use device='cpu' for it."
            except LeapjetError as error:
                reason = str(error)
            if reason:
                self._report.notes.append(f"There is no {name.replace('_', ' ')}. {reason}")

    def _compare(self) -> None:
        graphs, points, report = self._graphs, self._points, self._report
        try:
            reference = agreement.reference(graphs)
            expected = [reference(point) for point in points]
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            report.notes.append(f"PyMC's default back end cannot evaluate the model: {first_line}")
            return
        full = self._precision.is_full
        device = self._device if full else jax.devices("cpu")[0]
        sizes = agreement.errors(
            graphs, points, expected, device, self._precision if full else FLOAT64
        )
        # PyMC rounds to the dtypes that the graph declares, and leapjet does not.
        single = any(value.dtype == "float32" for value in graphs.unknowns)
        way_out = "If the model is well conditioned this is leapjet's fault: use pm.sample."
        report.problems += agreement.disagreement(
            graphs, sizes.max(axis=0), 1e-3 if single else 1e-6, way_out
        )
        if not full and report.ok:
            # A start may lie where no draw goes, so float32 must fail at all of them to count.
            sizes = agreement.errors(graphs, points, expected, self._device, self._precision)
            way_out = f"Rescale the data, or add jitter to a covariance. {OTHERWISE}"
            report.problems += agreement.disagreement(graphs, sizes.min(axis=0), 1e-2, way_out)
        if report.ok:
            report.notes.append(
                f"At {len(points)} starting points, the density and its gradient agree with "
                f"PyMC's default back end to {max(sizes.max(), 1e-16):.0e} of their size."
            )
