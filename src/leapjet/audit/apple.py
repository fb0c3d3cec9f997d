"""Compare a program's StableHLO with what the jax-mps plugin can run, as `apple.json` lists it."""

import json
import re
from functools import cache
from importlib.resources import files
from typing import Any

# JAX rewrites these on the way to the plugin, or the plugin lowers their source in its own way.
_REWRITTEN_DIALECTS = ("chlo.", "sdy.")
_OWN_CALLS = {"Qr", "ProductOfElementaryHouseholderReflectors"}
# Only jax 0.12 emits these, and the plugin needs 0.11.
_NEWER = {"stablehlo.fma", "stablehlo.exp2", "stablehlo.log2"}


OWN_LOWERING = "primitives_with_own_lowering"


@cache
def profile() -> dict[str, Any]:
    """Load the lists of what the plugin supports."""
    return json.loads(files(__package__).joinpath("apple.json").read_text())


def outside_profile(text: str) -> set[str]:
    """Find the operations, custom calls and element types in `text` that the plugin lacks."""
    ops = set(re.findall(r"(?<![#@\w])((?:stablehlo|chlo|sdy)\.\w+)", text))
    calls = set(re.findall(r"custom_call @([\w.]+)", text))
    dtypes = set(re.findall(r"tensor<(?:\d+x)*(complex<\w+>|[a-z]+\d+)>", text))
    ops = {op for op in ops - _NEWER if not op.startswith(_REWRITTEN_DIALECTS)}
    used = {"ops": ops, "custom_calls": calls - _OWN_CALLS, "dtypes": dtypes}
    return {name for kind, names in used.items() for name in names.difference(profile()[kind])}
