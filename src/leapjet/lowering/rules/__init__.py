"""One module for each family of Ops. Importing a module registers its rules."""

from leapjet.lowering.rules import (  # noqa: F401
    control,
    draws,
    elementwise,
    indexing,
    linalg,
    products,
    reductions,
    scan,
    shapes,
)
