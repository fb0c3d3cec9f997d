"""Running chains: the drivers of a kernel, the loop around them, and the traced sampler."""
