"""Find the latent variables of a model, whose coordinates the warm-up may learn.

What is read here only has to resemble the model. Any locations and scales give an exact change of
variables, so long as none depends, through any line of parents, on its own variable.
"""
