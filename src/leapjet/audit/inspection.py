"""The steps of `check`, each of which adds what it finds to the report."""

import contextlib
from collections.abc import Callable
from itertools import compress

import numpy as np
from jax.stages import Lowered
from pytensor.graph.fg import FunctionGraph

from leapjet.audit import agreement, apple, programs
from leapjet.audit.report import Problem, Report
from leapjet.backend import executables
from leapjet.backend.devices import resolve_device
from leapjet.backend.precision import FLOAT64, Precision
from leapjet.backend.upstream.jax import missing_primitive
from leapjet.config import SampleConfig
from leapjet.errors import (
    ArgumentError,
    DataError,
    LeapjetError,
    PrecisionError,
    UnsupportedError,
    quoted,
)
from leapjet.lowering.callbacks import NoCallbacks
from leapjet.lowering.program import BoundFunction
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs
from leapjet.model.single_precision import OTHERWISE
from leapjet.model.starts import Point
from leapjet.results.layout import plan_result
from leapjet.target import rounding
from leapjet.target.build import build_target
from leapjet.target.coordinates import Coordinates
from leapjet.target.target import Target

PLATFORMS = {"cpu": "cpu", "gpu": "cuda", "cuda": "cuda", "mps": "mps"}
"""For each platform, its name where JAX lowers for it."""
_KINDS = {
    NoCallbacks: "callback",
    UnsupportedError: "unsupported",
    PrecisionError: "precision",
    DataError: "data",
}


class Inspection:
    """Builds what a fit would build, for a platform that need not be here."""

    _exact: Target
    """The target in float64 on the CPU."""
    _target: Target
    """The target that would be sampled."""

    def __init__(self, graphs: ModelGraphs, precision: Precision) -> None:
        self._graphs, self._precision = graphs, precision
        self._report = Report(precision.platform, precision.name)
        self._platform = PLATFORMS.get(precision.platform, precision.platform)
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
        """Take every step that the problems found so far allow."""
        if self._attempt(self._find_points):
            self._list_callbacks()
            is_built = self._attempt(self._build)
            if is_built:
                self._attempt(self._lower_fit)
            self._lower_forward_calls()
            self._attempt(lambda: self._compare(self._target if is_built else self._exact))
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
        config = SampleConfig.from_arguments(device="cpu", precision=FLOAT64)
        self._exact = build_target(self._graphs, ModelData(), config)
        self._points = agreement.usable_points(self._exact)

    def _build(self) -> None:
        self._config = SampleConfig.from_arguments(device=self._device, precision=self._precision)
        self._target = build_target(self._graphs, ModelData(), self._config)

    def _bind(self, graph: FunctionGraph, precision: Precision) -> BoundFunction:
        forms = Coordinates.of(self._graphs, self._points[0], precision).forms
        return ModelData().bind(self._graphs.program(graph, precision), forms)

    def _owners(
        self, has: Callable[[BoundFunction], bool], precision: Precision | None = None
    ) -> str:
        precision = precision or self._precision
        found = programs.owners(self._graphs, lambda graph: has(self._bind(graph, precision)))
        return quoted(found) if found else "the model"

    def _list_callbacks(self) -> None:
        graphs = self._graphs
        names = tuple(variable.name for variable in graphs.model.deterministics)
        found = list(self._exact.bound.trace.callbacks)
        fatal = bool(found) and self._precision.platform == "mps"
        # A Deterministic that cannot be traced is reported with the fit.
        with contextlib.suppress(LeapjetError):
            found += self._bind(graphs.constrained(names), FLOAT64).trace.callbacks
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

    def _lower_fit(self) -> None:
        plan_result(self._target, self._config)
        for name, lower in programs.of_fit(self._target, self._config).items():
            if lacking := self._lower(name, lower):
                message = (
                    f"{self._owners(self._is_outside_profile)} needs {', '.join(lacking)}, which "
                    "Apple's GPUs lack. Use device='cpu'."
                )
                self._report.problems.append(Problem(message, "unsupported"))
                break
        rounding.check_before_run(self._target)

    def _is_outside_profile(self, bound: BoundFunction) -> bool:
        forms = [form for form in bound.trace.signature if form]

        def lower(platform: str) -> Lowered:
            with bound.precision.scope():
                operands = (bound.arguments, *forms)
                return executables.lower(bound.trace.call, operands, self._device, platform)

        return bool(self._lower(None, lower))

    def _lower(self, name: str | None, lower: programs.Lower) -> list[str]:
        """Keep the program's text, and list what the platform lacks for it."""
        try:
            text = lower(self._platform).as_text()
        except NotImplementedError as error:
            missing = missing_primitive(error)
            if isinstance(error, LeapjetError) or not missing:
                raise
            if self._platform == "mps" and missing not in apple.profile()[apple.OWN_LOWERING]:
                return [missing]
            if name:
                note = f"The program '{name}' uses {missing}, which only that device can lower."
                self._report.notes.append(note)
            return []
        if name:
            self._report.programs[name] = text
        return sorted(apple.outside_profile(text)) if self._platform == "mps" else []

    def _lower_forward_calls(self) -> None:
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

    def _compare(self, target: Target) -> None:
        graphs, points, report = self._graphs, self._points, self._report
        try:
            reference = agreement.reference(graphs)
            expected = [reference(point) for point in points]
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            report.notes.append(f"PyMC's default back end cannot evaluate the model: {first_line}")
            return
        # In a far tail PyMC's own density underflows, and is no reference.
        finite = [all(np.isfinite(part).all() for part in parts) for parts in expected]
        points, expected = list(compress(points, finite)), list(compress(expected, finite))
        if not points:
            report.notes.append("PyMC's default back end has no finite gradient at these starts.")
            return
        is_full = target.precision.is_full
        sizes = agreement.errors(target if is_full else self._exact, points, expected)
        # PyMC rounds to the dtypes that the graph declares, and leapjet does not.
        single = any(value.dtype == "float32" for value in graphs.value_vars)
        way_out = (
            "Unless the model is ill-conditioned, or censors or truncates far in a tail, where "
            "PyMC rounds, this is leapjet's fault: use pm.sample."
        )
        tolerance = 1e-3 if single else 1e-6
        report.problems += agreement.disagreement(graphs, sizes.max(axis=0), tolerance, way_out)
        if not is_full and report.ok:
            # A start may lie where no draw goes, so float32 must fail at all of them to count.
            sizes = agreement.errors(target, points, expected)
            way_out = f"Rescale the data, or add jitter to a covariance. {OTHERWISE}"
            report.problems += agreement.disagreement(graphs, sizes.min(axis=0), 1e-2, way_out)
        if report.ok:
            report.notes.append(
                f"At {len(points)} starting points, the density and its gradient agree with "
                f"PyMC's default back end to {max(sizes.max(), 1e-16):.0e} of their size."
            )
