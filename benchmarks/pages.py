"""How a benchmark's figures get into docs/, with what they were measured on."""

import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

import psutil

DOCS = Path(__file__).resolve().parents[1] / "docs"


def conditions(*peers: str) -> str:
    listing = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "pymc", "pytensor", *peers))
    return (
        f"{found[1] if found else platform.processor()}, {psutil.cpu_count()} cores, "
        f"{platform.system()}. Python {platform.python_version()}, {packages}."
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The first column is text, and the others are figures."""
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def publish(page: str, section: str, text: str) -> None:
    """Replace what stands between the section's two marks."""
    path, start, end = DOCS / page, f"<!-- {section} -->", f"<!-- end of {section} -->"
    before, rest = path.read_text().split(start)
    path.write_text(f"{before}{start}\n{text}\n{end}{rest.split(end)[1]}")
