"""What leapjet relies on in JAX and XLA beyond their public interfaces."""

import re


def missing_primitive(error: NotImplementedError) -> str | None:
    """Read from JAX's error which primitive has no lowering for a platform, if it says so."""
    found = re.search(r"for primitive '(\w+)'", str(error))
    return found[1] if found else None
