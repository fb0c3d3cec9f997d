"""Check leapjet on a GPU, in parts of under 10 minutes, and write the tables of docs/gpu.md."""

import argparse
import sys

from benchmarks.gpu_check import page, parts
from benchmarks.gpu_check.processes import Processes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", help="such as hard-funnel, or hard for all of a kind")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="cpu rehearses")
    parser.add_argument("--list", action="store_true", help="only name the parts")
    args = parser.parse_args()
    processes = Processes(args.device)
    try:
        chosen = parts.choose(args.parts, processes.is_rehearsal)
    except ValueError as error:
        parser.error(str(error))
    if args.list:
        print("\n".join(chosen))
        return
    machine = processes.run("machine", limit=120)
    if "failure" in machine:
        sys.exit(f"{machine['failure']}\nWithout a GPU, rehearse with: make gpu-check DEVICE=cpu")
    failed = []
    for name in chosen:
        print(name, flush=True)
        cells = parts.run(name, processes)
        for cell in cells:
            print(f"  {cell.column}: {page.text_of(cell.result)}", flush=True)
        # After each part, so that one which is cut short costs no other.
        written = page.record(cells, machine["conditions"], machine["platform"])
        failed += [name] * any(cell.fails for cell in cells)
    print(f"Wrote {written}.")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


main()
