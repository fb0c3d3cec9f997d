"""The check of a GPU: that it can fail, and that a rehearsal never passes for a GPU's figures."""

import shutil

import numpy as np
import pytest
from scipy import stats

from benchmarks.gpu_check import models, page, parts, references
from benchmarks.gpu_check.processes import Processes


@pytest.fixture
def files(monkeypatch, tmp_path):
    shutil.copyfile(page.PAGE, tmp_path / "gpu.md")
    for name, file in {"PAGE": "gpu.md", "RESULTS": "results.json", "REHEARSAL": "out"}.items():
        monkeypatch.setattr(page, name, tmp_path / file)


def timed(column, seconds, rhat=1.0):
    return parts.Cell("speed", "schools", column, {"seconds": seconds, "ess": 900, "rhat": rhat})


def test_a_rehearsal_leaves_the_manual_alone(files):
    before = page.PAGE.read_text()
    written = page.record([timed("leapjet", 3)], "A processor.", "cpu").read_text()
    assert "A rehearsal without a GPU" in written and "300 (3.0 s)" in written
    assert page.PAGE.read_text() == before and not page.RESULTS.exists()


def test_parts_add_up_to_one_table_beside_the_best_peer_that_converged(files):
    cells = timed("leapjet", 3), timed("NumPyro, 4 chains", 18), timed("NumPyro, 16 chains", 1, 1.3)
    page.record(cells, "A card.", "gpu")
    late = parts.Cell("speed", "schools", "nutpie", {"failure": "over 270 s"})
    assert page.record([late], "A card.", "gpu") == page.PAGE
    row = "| schools | 300 (3.0 s) | 50 (18.0 s) | R-hat 1.30 | over 270 s |  | 6.00 | none |"
    assert row in page.PAGE.read_text()
    assert not late.fails and late._replace(column="leapjet").fails


def test_a_rehearsal_takes_one_part_of_each_kind_and_a_gpu_takes_all():
    assert [parts.PARTS[name][0] for name in parts.choose([], True)] == list(parts.KINDS)
    assert parts.choose([], False) == list(parts.PARTS)
    assert len(parts.choose(["large", "hard-funnel"], False)) == len(models.FITTED["large"]) + 1
    with pytest.raises(ValueError, match="'lage' is no part"):
        parts.choose(["lage"], False)


def test_a_job_ends_at_its_limit():
    assert Processes("cpu").run("machine", limit=0) == {"failure": "over 0 s"}


@pytest.mark.parametrize("name", ["normal_mean", "half_normal_alone"])
def test_exact_draws_agree_with_the_known_quantiles_and_others_do_not(name):
    total = np.random.default_rng(1).normal(0.5, 1.0, size=10).sum()
    law = stats.norm(total / 11, 11**-0.5) if name == "normal_mean" else stats.halfnorm()
    known, draws = references.stored()[name], law.rvs((16, 250), random_state=0)
    (variable,) = known
    assert references.compare({variable: draws}, known)["z"] < 4
    for wrong in (draws + 0.2 * law.std(), 1.3 * draws, draws * np.nan, draws * 0):
        assert references.compare({variable: wrong}, known)["z"] > 5


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
def test_every_known_posterior_is_of_its_model():
    known = references.stored()
    assert {*models.FITTED["core"], *models.FITTED["hard"]} <= known.keys()
    for name, reference in known.items():
        assert reference.keys() <= models.ALL[name]().named_vars.keys(), name
