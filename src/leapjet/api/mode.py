"""`MODE`: leapjet as a back end of PyTensor."""

from pytensor.compile.mode import Mode
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter

from leapjet.lowering.linker import QUERY, Linker, traced_inputs
from leapjet.model import pipeline


class _Passes(GraphRewriter):
    """This applies the passes that change a number, ahead of PyTensor's own rewrites."""

    def apply(self, graph: FunctionGraph) -> None:
        # An inner graph has no updates, and has been seen as part of the outer one.
        if graph.update_mapping is None:
            return
        pairs = zip(graph.inputs, traced_inputs(graph), strict=True)
        varying = [variable for variable, is_traced in pairs if is_traced]
        for i, new in enumerate(pipeline.passed(varying, graph.outputs, pipeline.VALUE).outputs):
            if new is not graph.outputs[i]:
                new = graph.outputs[i].type.filter_variable(new)
                graph.change_node_input(*graph.get_output_client(i), new, reason="leapjet")


MODE = Mode(Linker(), QUERY.register((_Passes(), -1)))
"""This PyTensor mode runs a graph on the default JAX device, through leapjet's lowering.

Pass it as `pytensor.function(..., mode=MODE)`, or to PyMC as `compile_kwargs={"mode": MODE}`.
Results are NumPy arrays, and updates behave as on the default back end, though the random numbers
differ. A function whose shapes depend on the values of a real input runs in NumPy, with a warning.
"""
