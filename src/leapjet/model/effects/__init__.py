"""Read a density as a function of hyperparameters, and of rows that are linear in the effects."""
