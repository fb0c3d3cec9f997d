"""Running a model: the drivers of the kernel, and the warm-up and sampling around them."""
