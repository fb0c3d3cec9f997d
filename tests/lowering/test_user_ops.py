"""A user's Python code is entered by one thread at a time, and is asked anew by every call."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.op import Op

import leapjet as lj
from leapjet.lowering.turns import GRAPH_WORK, user_code

pytestmark = pytest.mark.filterwarnings("ignore:.*calls back to the host")
python_op = pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])


def finishes(*tasks):
    """Run the tasks at once, on threads that a deadlock cannot keep the process waiting for."""
    results = {}
    threads = [
        threading.Thread(target=lambda t=task: results.update({t: t()}), daemon=True)
        for task in tasks
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    return [results[task] for task in tasks]


def test_callbacks_and_work_on_data_take_turns_at_an_op_with_state():
    scratch = np.zeros(2)

    @python_op
    def doubled(values):
        scratch[:] = 2 * values
        time.sleep(0.001)
        return scratch

    x = pt.dvector()
    on_device = lj.function([x], doubled(x))
    on_data = lj.function([x], x + doubled(pytensor.shared(np.full(2, -1.0))))

    def errors(number):
        values = np.full(2, float(number))
        results = [(on_device(values), on_data(values)) for _ in range(20)]
        return np.array(results) - [[2 * number], [number - 2]]

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal([*pool.map(errors, range(4))], 0)


@pytest.mark.parametrize(
    "hold",
    [
        lambda: pm.Data("z", np.zeros(2)),
        lambda: pt.constant(np.zeros(2)),
        lambda: pt.constant(np.zeros(100)),
    ],
    ids=["data", "constant", "large_constant"],
)
def test_an_op_on_data_or_constants_is_asked_by_every_call(hold):
    settings, default = {}, Op.do_constant_folding
    shifted = python_op(lambda values: values + settings["shift"])
    with pm.Model() as model:
        mean = pm.Deterministic("mean", shifted(hold()).mean())
        pm.Normal("a", mean)
    compiled = lj.compile(model)
    for settings["shift"] in (1.0, 5.0):
        assert float(compiled.logp_and_grad({"a": 0.0})[1]["a"]) == settings["shift"]
        prior = lj.sample_prior_predictive(1, model, ["mean"], progressbar=False).prior
        assert prior["mean"].item() == settings["shift"]
    assert Op.do_constant_folding is default


def test_an_op_may_call_a_program_that_calls_back():
    x = pt.dvector()
    inner = lj.function([x], python_op(np.square)(x))
    inner(np.ones(2))
    outer = lj.function([x], python_op(lambda values: np.asarray(inner(values)) + 1)(x))
    (result,) = finishes(lambda: np.asarray(outer(np.array([2.0, 3.0]))))
    np.testing.assert_array_equal(result, [5, 10])


def test_an_op_that_works_on_a_graph_and_graph_work_that_runs_an_op_both_finish():
    both_inside = threading.Barrier(2)

    def nested(outer, inner):
        with outer:
            both_inside.wait()
            with inner:
                return True

    assert all(
        finishes(lambda: nested(user_code(0), GRAPH_WORK), lambda: nested(GRAPH_WORK, user_code(0)))
    )
