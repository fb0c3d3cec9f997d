"""Markov chain Monte Carlo on flat vectors, in JAX and NumPy, with no knowledge of graphs."""
