"""This package chooses devices and precisions, and compiles and caches executables."""
