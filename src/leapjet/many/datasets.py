"""Take each data set as it is when it is given, since a generator may go on to change it."""

import hashlib
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle

from leapjet.many.fit import Dataset


def copied(datasets: Iterable[Dataset]) -> list[Dataset]:
    """Copy the values of each data set. Equal values, such as a common design, share one copy."""
    copies: dict[bytes, Any] = {}

    def copy(value: Any) -> Any:
        try:
            content = cloudpickle.dumps(value)
        except (TypeError, pickle.PicklingError):
            # Such a value is no array either, which the error of its own fit will say.
            return value
        digest = hashlib.sha256(content).digest()
        if digest not in copies:
            copies[digest] = pickle.loads(content)
        return copies[digest]

    return [
        {name: copy(value) for name, value in dataset.items()}
        if isinstance(dataset, Mapping)
        else dataset
        for dataset in datasets
    ]
