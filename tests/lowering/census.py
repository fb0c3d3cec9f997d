"""What becomes of each Op class of PyTensor and PyMC. Run it to rewrite the table in the docs."""

import contextlib
import importlib
import inspect
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import pymc
import pytensor
from pytensor.graph.op import Op
from pytensor.scalar import Composite, ScalarOp
from pytensor.scalar.loop import ScalarLoop
from pytensor.tensor.random.op import RandomVariable

from leapjet.lowering import random
from leapjet.lowering.registry import RULES
from leapjet.lowering.rules.scalars import FUNCTIONS

PAGE = Path(__file__).parents[2] / "docs" / "operations.md"
HEADING = "## Census\n"

# Other back ends, whose import changes JAX's configuration, and modules that hold no mathematics.
SKIPPED = (
    "pytensor.link.",
    "pytensor.bin",
    "pytensor.misc.check",
    "pytensor.d3viz",
    "pymc.sampling.jax",
    "pymc.testing",
)

# Each key is a class or a module.
REASONS = {
    "Base class, never in a graph": """
        COp ExternalCOp OpenMPOp _NoPythonOp _NoPythonCOp Output ScalarOp UnaryScalarOp
        BinaryScalarOp UnaryBitOp BinaryBitOp LogicalComparison FixedLogicalComparison
        ScalarInnerGraphOp SolveBase BaseBlockDiagonal Stack ScipyWrapperOp ScipyScalarWrapperOp
        ScipyVectorWrapperOp __ComparisonOpSparseDense __ComparisonOpSparseSparse RNGConsumerOp
        AbstractRNGConstructor RandomVariable ScipyRandomVariable""",
    "Rewritten to tensor Ops first": "pytensor.xtensor",
    "Made only by rewrites for other back ends": """
        pytensor.tensor.blas pytensor.sparse.rewriting Usmm LUFactorTridiagonal
        SolveLUFactorTridiagonal""",
    "PyMC's bookkeeping, gone before a density is built": "pymc.logprob pymc.model",
    "Python code: calls back to the host": """
        FromFunctionOp _PolyaGammaLogDistFunc PdbBreakpoint CustomDistRV
        SimulatorRV""",
    "JAX has no such routine: calls back to the host": "QZ",
    "Improper prior: has a density, and no draws": "FlatRV HalfFlatRV ICARRV",
    "Builds a Python slice or edits a list: on data only": "MakeSlice pytensor.typed_list",
}


def _subclasses(cls):
    return {found for child in cls.__subclasses__() for found in (child, *_subclasses(child))}


def op_classes():
    for package in (pytensor, pymc):
        root = Path(package.__file__).parent
        for path in sorted(root.rglob("*.py")):
            name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            if not name.startswith(SKIPPED):
                with contextlib.suppress(ImportError), warnings.catch_warnings(action="ignore"):
                    importlib.import_module(name.removesuffix(".__init__"))
    shipped = [cls for cls in _subclasses(Op) if cls.__module__.startswith(("pytensor.", "pymc."))]
    foreign = ("pytensor.link.jax.dispatch", "pytensor.link.numba")
    return [
        cls
        for cls in shipped
        # PyMC makes a class for each CustomDist.
        if hasattr(sys.modules[cls.__module__], cls.__name__)
        and not cls.__module__.startswith(foreign)
    ]


def is_lowered(cls):
    if issubclass(cls, RandomVariable):
        return not inspect.isabstract(cls) and random.has_sampler(object.__new__(cls))
    known = (*FUNCTIONS, Composite, ScalarLoop) if issubclass(cls, ScalarOp) else tuple(RULES)
    return issubclass(cls, known)


def reason(cls):
    for text, keys in REASONS.items():
        if cls.__module__.startswith(tuple(key for key in keys.split() if "." in key)):
            return text
    return next((text for text, keys in REASONS.items() if cls.__name__ in keys.split()), None)


def section():
    classes = op_classes()
    groups = defaultdict(set)
    for cls in classes:
        groups[True if is_lowered(cls) else reason(cls)].add(cls)
    rows = [
        f"| {text} | {len(groups[text])} | "
        + ", ".join(f"`{key}`" for key in keys.split() if not text.startswith("Base"))
        + " |"
        for text, keys in REASONS.items()
    ]
    return "\n".join(
        [
            HEADING,
            f"Of the {len(classes)} Op classes in PyTensor {pytensor.__version__} and PyMC "
            f"{pymc.__version__}, {len(groups[True])} have a rule or a sampler. The others:\n",
            "| Why not | Classes | Which |",
            "|---|---|---|",
            *rows,
            "",
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + section())
