"""The block update, which moves a model's Gaussian effects together with their hyperparameters."""
