"""JAX cannot run in a process that was forked after it had started."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It forks as Linux does.")

SCRIPT = """
import multiprocessing, sys
import jax, pymc as pm

def calls():
    import leapjet as lj

    with pm.Model() as model:
        x = pm.Normal("x")
    compiled = lj.compile(model)
    return [
        lambda: lj.sample(5, model=model, quiet=True),
        lambda: lj.sample_prior_predictive(5, model, progressbar=False),
        lambda: compiled.logp({"x": 0.0}),
    ]

def child(made, is_refused):
    try:
        for call in made or calls():
            try:
                call()
            except RuntimeError as error:
                assert is_refused and "spawn" in str(error)
            else:
                assert not is_refused
    except RuntimeError as error:
        assert is_refused and "spawn" in str(error)

def forked(*arguments):
    process = multiprocessing.get_context("fork").Process(target=child, args=arguments, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0

if sys.argv[1] == "before":
    import leapjet
    forked(None, False)
    made = calls()
    forked(made, True)
    child(made[-1:], False)
else:
    jax.numpy.ones(3).block_until_ready()
    forked(None, True)
    child(None, False)
"""


@pytest.mark.parametrize(
    "imported", ["before", pytest.param("after", marks=pytest.mark.exhaustive)]
)
def test_a_call_is_refused_only_if_jax_had_started_before_the_fork(imported):
    done = subprocess.run([sys.executable, "-c", SCRIPT, imported], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1000:]
