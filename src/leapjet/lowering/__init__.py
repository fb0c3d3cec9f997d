"""This package turns a PyTensor graph into a JAX function. It knows nothing of PyMC models.

Start with `walk`, which visits the nodes of a graph, and `registry`, which gives it a rule for each
Op. `program` keeps the traces that result, and binds them to data.
"""

from leapjet.lowering import rules  # noqa: F401  Importing registers them.
