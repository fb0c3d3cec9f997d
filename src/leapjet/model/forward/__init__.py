"""This package makes new draws from stored ones: it picks them, builds their graph and runs it."""
