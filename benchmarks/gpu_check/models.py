"""The models of the check, by kind."""

from benchmarks import large_models
from benchmarks import models as speed
from tests.models import core, hard

FITTED = {"core": core.CASES, "hard": hard.CASES, "large": large_models.CASES}
TIMED = speed.CASES | large_models.CASES
# Each has its own cause to differ between runs: sums by group, products, and discrete updates.
REPEATED = {"nested": "float64", "logistic_small": "float32", "latent_class": "float64"}
ALL = core.CASES | hard.CASES | TIMED | speed.DISCRETE
