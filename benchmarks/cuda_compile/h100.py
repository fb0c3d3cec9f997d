"""XLA compiles for a GPU of which it has only a description. This needs JAX's CUDA plugin."""

import functools
import mmap
import tempfile
import time
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from benchmarks.cuda_compile.launches import Block, parse
from leapjet.audit.programs import Lower
from leapjet.backend import executables
from leapjet.backend.precision import FLOAT64


class Compilation(NamedTuple):
    program: Block
    seconds: float
    """These are of processor time, without those of `ptxas`."""


@functools.cache
def _device() -> jax.Device:
    """The plugin's binary holds the descriptions of several cards, as text."""
    library = Path(str(files("jax_plugins.xla_cuda13") / "xla_cuda_plugin.so"))
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        name = data.find(b'device_description_str: "NVIDIA H100 80GB HBM3"')
        text = data[data.rfind(b"gpu_device_info {", 0, name) : data.find(b"\0", name)].decode()
    topology = topologies.get_topology_desc("h100", "cuda", target_config=text, topology="1x1x1")
    return topology.devices[0]


def _lower(function: Any, arguments: Any, *_: Any) -> jax.stages.Lowered:
    place = jax.sharding.make_single_device_sharding(_device())
    forms = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), arguments
    )
    return jax.jit(function, keep_unused=True).trace(*forms).lower(lowering_platforms=("cuda",))


def compiled(lower: Lower) -> Compilation:
    """Compile one of leapjet's programs with the options that a GPU gets."""
    with mock.patch.object(executables, "lower", _lower), FLOAT64.scope():
        lowered = lower("cuda")
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        executable = lowered.compile({**executables.options_for("gpu"), "xla_dump_to": folder})
        seconds = time.process_time() - start
        # A program that no pass changes has only the first of these.
        dump = max(Path(folder).glob("*.thunk_sequence*.txt"))
        return Compilation(parse(dump.read_text(), executable.as_text()), seconds)
