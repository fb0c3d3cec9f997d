"""This package rewrites arrays whose length depends on a parameter to arrays of fixed length."""

from leapjet.lowering.masks.rewrite import with_fixed_shapes

__all__ = ["with_fixed_shapes"]
