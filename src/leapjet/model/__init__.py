"""From a `pm.Model` to graphs, and from those to JAX functions of points and data."""
