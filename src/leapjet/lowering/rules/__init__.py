"""Each module here holds the rules for one family of Ops. Importing it registers them."""

from leapjet.lowering.rules import (  # noqa: F401
    control,
    decompositions,
    diagonals,
    draws,
    elementwise,
    indexing,
    matrix_functions,
    ode,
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
