"""The posteriordb corpus, which is other people's data and so lies beside the checkout."""

import json
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "posteriordb"


def cases() -> dict[str, Callable[[], Any]]:
    return runpy.run_path(str(FOLDER / "models.py"))["CASES"] if FOLDER.is_dir() else {}


def references() -> dict[str, Any]:
    return json.loads((FOLDER / "reference.json").read_text()) if FOLDER.is_dir() else {}
