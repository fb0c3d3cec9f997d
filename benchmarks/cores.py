"""One chain on one core and on two: `python -m benchmarks.cores`. This needs Linux."""

import hashlib
import json
import os
import sys
from statistics import geometric_mean

from benchmarks import pages
from benchmarks.measure import measure

DRAWS, REPEATS = 1000, 2


def _fit(name: str, cores: int) -> None:
    """The affinity is set before JAX starts its threads."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    import leapjet as lj
    from benchmarks.large_models import CASES

    model = CASES[name]()
    print(json.dumps({"call": "ready"}), flush=True)
    for _ in range(REPEATS):
        draws = lj.sample(DRAWS, chains=1, model=model, random_seed=1, quiet=True).posterior
        found = {
            "seconds": draws.attrs["tuning_time"] + draws.attrs["sampling_time"],
            "digest": hashlib.sha256(
                b"".join(x.values.tobytes() for x in draws.values())
            ).hexdigest(),
            "is_fused": "fused_loop" in draws.attrs["optimizations"],
        }
        print(json.dumps(found), flush=True)


def main() -> None:
    from benchmarks.large_models import CASES

    rows, ratios = [], []
    for name in sys.argv[1:] or CASES:
        fits = []
        for cores in (2, 1):
            fits.append(measure("benchmarks.cores", ["--fit", name, cores], ["fit"] * REPEATS, 300))
            if not fits[0][0]["is_fused"]:
                break
        else:
            two, one = (min(fit["seconds"] for fit in each) for each in fits)
            is_same = len({fit["digest"] for each in fits for fit in each}) == 1
            ratios.append(one / two)
            rows.append(
                [name, f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}", "yes" if is_same else "no"]
            )
            print(*rows[-1], flush=True)
    rows.append(["Geometric mean", "", "", f"**{geometric_mean(ratios):.2f}**", ""])
    table = pages.table(["Seconds", "One core", "Two", "Ratio", "Same draws"], rows)
    print(table)
    if not sys.argv[1:]:
        pages.publish("benchmarks.md", "cores", f"{table}\n\n{pages.conditions('llvmlite')}")


if __name__ == "__main__":
    _fit(sys.argv[2], int(sys.argv[3])) if sys.argv[1:2] == ["--fit"] else main()
