"""Compile the benchmark models for an H100, and publish the counts. Names pick some models."""

import gc
import logging
import sys
import warnings

from benchmarks import large_models, models, pages
from benchmarks.cuda_compile import counts

CASES = models.CASES | models.DISCRETE | large_models.CASES
HEADER = ["Model", "Density", "Others", "With learnt maps", "Waits", "Seconds"]
HEADER += ["NumPyro: others", "Waits", "Seconds", "Other programs: seconds"]


def _row(name: str) -> list[object]:
    model = CASES[name]()
    plain = counts.step(model, reparameterize=False)
    row: list[object] = [name, plain.of_density, f"{plain.launches - plain.of_density:.1f}"]
    seconds = f"{plain.seconds:.0f}"
    if counts.has_maps(model):
        learnt = counts.step(model)
        row.append(f"{learnt.launches - plain.of_density:.1f}")
        seconds += f" to {learnt.seconds:.0f}"
    else:
        learnt = plain
        row.append("")
    row += [f"{learnt.waits:.3g}", seconds]
    if name in models.DISCRETE:
        row += [""] * 3
    else:
        peer = counts.step(model, engine="numpyro")
        row += [
            f"{peer.launches - peer.of_density:.1f}",
            f"{peer.waits:.3g}",
            f"{peer.seconds:.0f}",
        ]
    row.append(f"{sum(counts.other_programs(model).values()):.0f}")
    print(*row, sep=" | ", flush=True)
    gc.collect()
    return row


warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
table = pages.table(HEADER, map(_row, sys.argv[1:] or CASES))
if not sys.argv[1:]:
    pages.publish("gpu.md", "cuda-compile", f"{table}\n\n{pages.conditions('numpyro')}")
