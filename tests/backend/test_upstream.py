"""Canaries: each fails if another library changes something private that leapjet relies on."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from jax.extend.core import Primitive
from pymc.logprob.utils import CheckParameterValue
from pymc.step_methods.compound import Competence
from pytensor.graph.basic import Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors, toposort
from scipy.interpolate import UnivariateSpline

import leapjet
from leapjet.backend import executables
from leapjet.backend.upstream import jax as of_jax
from leapjet.backend.upstream import pymc as of_pymc
from leapjet.backend.upstream import pytensor as of_pytensor
from leapjet.backend.upstream.scipy import as_polynomials
from leapjet.backend.upstream.xarray import LazyArray
from leapjet.lowering.rewriting import rewritten
from tests.oracle import target_of


def lowered(function):
    return executables.lower(function, [np.zeros(100, np.float32)], jax.devices("cpu")[0])


def output_of(code):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, text=True).strip()


def messages(density):
    return [node.op.msg for node in toposort([density]) if isinstance(node.op, CheckParameterValue)]


def private_names(source):
    """Yield the private names that a module imports, or reads from an object other than `self`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Attribute):
            names = [node.attr]
        else:
            continue
        yield from (name for name in names if name.startswith("_") and not name.endswith("__"))


def test_no_other_module_uses_a_private_name_of_another_library():
    files = Path(leapjet.__file__).parent.rglob("*.py")
    sources = [file.read_text() for file in files if file.parent.name != "upstream"]
    own = {"_replace", "_fields", "_asdict"}
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            own.add(getattr(node, "attr", None) or getattr(node, "id", None))
    assert {name for source in sources for name in private_names(source)} <= own


def test_importing_leapjet_binds_no_private_name_of_another_library():
    for file in Path(leapjet.__file__).parent.rglob("*.py"):
        nodes = [n for n in ast.parse(file.read_text()).body if isinstance(n, ast.ImportFrom)]
        assert not [name for node in nodes for name in private_names(ast.unparse(node))], file


@pytest.mark.parametrize(
    "option", (of_jax.CPU_OPTIONS | of_jax.WIDE_VECTORS | of_jax.GPU_OPTIONS).items()
)
def test_xla_knows_the_option(option):
    lowered(lambda x: -x).compile(dict([option]))


def test_a_callback_shows_in_a_programs_text():
    assert of_jax.calls_back(lowered(lambda x: jax.pure_callback(np.sin, x, x)).as_text())
    assert not of_jax.calls_back(lowered(lambda x: -x).as_text())


def test_a_constant_is_in_a_programs_text_or_among_the_hoisted_ones():
    def identity(table):
        program = lowered(lambda x: x + table)
        return program.as_text(), [each.tobytes() for each in of_jax.hoisted_constants(program)]

    table = np.arange(100, dtype=np.float32)
    assert identity(table) == identity(table.copy())
    assert identity(table) != identity(table + 1)


def test_jax_names_the_primitive_that_it_cannot_lower():
    primitive = Primitive("canary")
    primitive.def_abstract_eval(lambda x: x)
    with pytest.raises(NotImplementedError) as caught:
        lowered(lambda x: primitive.bind(x))
    assert of_jax.missing_primitive(caught.value) == "canary"


def test_a_spline_equals_its_polynomials():
    x = np.linspace(0, 3, 12)
    spline = UnivariateSpline(x, np.sin(x), s=0)
    np.testing.assert_allclose(as_polynomials(spline)(x + 0.1), spline(x + 0.1))


def test_xarray_reads_a_lazy_array_once_and_edits_a_copy():
    table = np.arange(6.0).reshape(2, 3)
    reads = []

    class Table(LazyArray):
        shape = table.shape
        dtype = table.dtype

        def select(self, key):
            reads.append(key)
            return table[key]

    variable = xr.Variable(("row", "column"), Table().for_xarray())
    part = variable[:, [2, 0]]
    assert not reads
    assert part.values.tolist() == part.values.tolist() == [[2, 0], [5, 3]]
    assert len(reads) == 1
    variable[0, 0] = -1
    assert (variable.values[0, 0], table[0, 0]) == (-1, 0)


@pytest.mark.parametrize("differentiated", [False, True])
def test_pytensor_turns_log_erfc_to_a_series_at_the_limit(differentiated):
    x = pt.dscalar()
    y = pt.log(pt.erfc(x))
    graph = rewritten([x], [pytensor.grad(y, x) if differentiated else y])
    constants = [v.data for v in ancestors(graph.outputs) if isinstance(v, Constant)]
    assert of_pytensor.ERFC_LIMIT in constants


@pytest.mark.parametrize("function", [pt.linalg.cholesky, pt.linalg.det, pt.linalg.inv])
def test_linear_algebra_is_known_by_its_module(function):
    module = type(function(pt.dtensor3()).owner.op.core_op).__module__
    assert module.startswith(of_pytensor.LINALG_PACKAGE)
    assert of_pytensor.LINALG_INFIX in module


def test_pytensors_jax_registry_is_in_its_module():
    # Importing it changes JAX's settings, so another process does that.
    code = f"from {of_pytensor.JAX_DISPATCH_MODULE} import jax_funcify as f; print(len(f.registry))"
    assert int(output_of(code)) > 1


def test_pytensor_refuses_an_undeclared_broadcast_in_an_alloc():
    node = pt.alloc(pt.dvector(), pt.lscalar()).owner
    of_pytensor.check_alloc_broadcast(node, np.zeros(3), (3,))
    with pytest.raises(ValueError, match="broadcast"):
        of_pytensor.check_alloc_broadcast(node, np.zeros(1), (3,))


def test_pytensor_refuses_an_undeclared_broadcast_in_a_write():
    node = pt.dvector()[pt.lvector()].inc(pt.dvector()).owner
    of_pytensor.check_write_broadcast(node.op, node, np.zeros(4), np.zeros(3), np.arange(3))
    with pytest.raises(ValueError, match="broadcast"):
        of_pytensor.check_write_broadcast(node.op, node, np.zeros(4), np.zeros(1), np.arange(3))


def test_a_core_node_takes_one_block():
    node = pt.linalg.cholesky(pt.dtensor3()).owner
    core = of_pytensor.core_node(node)
    assert core.op == node.op.core_op
    assert core.inputs[0].ndim == 2


def test_pymc_builds_its_private_random_variables():
    hurdle = pm.HurdleGamma.dist(psi=0.5, alpha=1, beta=1)
    factor = pm.LKJCholeskyCov.dist(eta=1, n=2, sd_dist=pm.HalfNormal.dist(), compute_corr=False)
    assert type(hurdle.owner.op).__name__ == of_pymc.HURDLE
    assert type(factor.owner.op).__name__ == of_pymc.LKJ_CHOLESKY_COV


def test_pymc_takes_the_density_of_a_marked_op():
    node = pm.Normal.dist().owner
    marked = of_pymc.with_density(node.op, lambda value, *_: 3 * value)
    assert pm.logp(marked.make_node(*node.inputs).out, 2.0).eval(mode="FAST_COMPILE") == 6


def test_jax_lists_its_back_ends_once_it_has_started():
    jax.devices()
    assert of_jax.has_started()


def test_pymcs_checks_have_their_messages():
    zero_sum = pm.logp(pm.ZeroSumNormal.dist(shape=3), pt.vector(shape=(3,)))
    mixture = pm.Mixture.dist(pt.vector(shape=(2,)), pm.Normal.dist([0, 1]))
    assert of_pymc.ZERO_SUM_CHECK in messages(zero_sum)
    assert any(of_pymc.MIXTURE_WEIGHTS_CHECK in text for text in messages(pm.logcdf(mixture, 0)))
    category = pm.logp(pm.Categorical.dist(pt.vector(shape=(3,))), 0)
    assert any(of_pymc.PROBABILITIES_CHECK in text for text in messages(category))


def test_pymcs_differential_equation_keeps_its_system_and_times():
    op = pm.ode.DifferentialEquation(lambda y, t, p: p[0] * y, [1.0], n_states=1, n_theta=1, t0=0.5)
    system = of_pymc.ode_system(op).maker.fgraph
    assert [variable.name for variable in system.inputs] == ["y", "t", "p", "dydp"]
    assert of_pymc.ode_times(op).tolist() == [0.5, 1]
    assert of_pymc.has_default_solver(op)
    # Other tolerances than odeint's own would have to be passed on.
    assert "tol" not in inspect.getsource(type(op))


def test_pymc_rates_a_step_method():
    assert of_pymc.competence(pm.NUTS, pm.Normal.dist(), True) != [Competence.INCOMPATIBLE]
    assert of_pymc.competence(pm.NUTS, pm.Poisson.dist(1), False) == [Competence.INCOMPATIBLE]


@pytest.mark.parametrize("fitted_to", [1.0, 2.0])
def test_pymc_finds_what_new_data_makes_volatile(fitted_to):
    with pm.Model() as model:
        mean = pm.Deterministic("mean", 2 * pm.Data("x", 1.0))
    volatile = of_pymc.forward_step("compute_volatile_vars")(
        FunctionGraph(outputs=[mean], clone=False),
        vars_in_trace={mean},
        rvs=set(),
        constant_data=of_pymc.forward_step("build_constant_data")(
            {"x": np.array(fitted_to)}, {}, model
        ),
        volatile_vars=set(),
        freeze_vars=set(),
    )
    assert (mean in volatile) == (fitted_to != 1)


def test_pymcs_warning_of_frozen_variables_takes_the_same_arguments():
    assert set(
        inspect.signature(of_pymc.forward_step("maybe_warn_implicit_freeze")).parameters
    ) == {
        *("auto_frozen", "volatile_closure", "volatile_vars", "rv_set", "vars_in_trace_set"),
        *("constant_data", "model", "trace_coords"),
    }


def test_the_facts_that_rewrites_note_on_constants_are_known_by_their_names():
    x, matrix, index = pt.vector(), pt.constant(np.eye(3)), pt.constant(np.array([2, 0, 1]))
    rewritten([x], [pt.linalg.solve(matrix, pt.zeros(3)[index].inc(x)[index])])
    noted = {*vars(matrix.tag), *vars(index.tag)} - {"trace"}
    assert noted
    assert all(name.startswith(of_pytensor.FACTS_OF_CONSTANTS) for name in noted)


def test_the_attributes_that_ops_derive_still_have_their_names():
    x = pytensor.scalar.float64()
    ops = [pt.exp, pytensor.scalar.Composite([x], [-x]), pytensor.scalar.convert_to_int8]
    ops.append(pt.linalg.cholesky(pt.tensor3()).owner.op)
    assert of_pytensor.DERIVED_IN_OPS - {name for op in ops for name in dir(op)} <= {
        "gufunc",
        "output_types_preference",
    }


def test_no_rewrite_fails_on_a_graph_of_leapjets_own_ops(caplog):
    with pm.Model() as model:
        shape = pm.LogNormal("shape")
        pm.Censored("y", pm.StudentT.dist(shape), None, 2, observed=[1.0, 2])
        pm.Bernoulli("z", pm.Beta("share", 1, 1) * pm.math.invprobit(shape), observed=[0, 1])
    target_of(model)
    assert not [record for record in caplog.records if record.name.startswith("pytensor")]
