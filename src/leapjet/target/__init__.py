"""The target of inference: a model's log density on flat vectors, with its data."""
