"""One module for each family of Ops. Importing a module registers its rules."""

from leapjet.lowering.rules import (  # noqa: F401
    control,
    decompositions,
    diagonals,
    draws,
    elementwise,
    indexing,
    linalg,
    matrix_functions,
    optimize,
    products,
    reductions,
    scan,
    shapes,
    signals,
    solvers,
    sparse,
    tables,
)
