import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from leapjet.engines.packing import LARGEST_PACKED, Packing

SHAPES = [(), (0,), (1,), (2, 3), (LARGEST_PACKED + 1,)]
FORMS = st.tuples(st.sampled_from(SHAPES), st.sampled_from(["float32", "int32", "uint32", "bool"]))


@given(st.lists(FORMS, max_size=8))
def test_a_packed_tree_is_few_arrays_and_comes_back_whole(forms):
    rng = np.random.default_rng(0)
    tree = {i: rng.integers(9, size=shape).astype(dtype) for i, (shape, dtype) in enumerate(forms)}
    packing = Packing(tree)
    packed = packing.pack(tree)
    assert len(packed) <= 4 + sum(leaf.size > LARGEST_PACKED for leaf in tree.values())

    forms = jax.eval_shape(lambda arrays: packing.pack(packing.unpack(arrays), jnp), packed)
    assert [(f.shape, f.dtype) for f in forms] == [(a.shape, a.dtype) for a in packed]
    for name, leaf in packing.unpack(packed).items():
        np.testing.assert_array_equal(leaf, tree[name], strict=True)
