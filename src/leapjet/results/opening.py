"""The choice of a fit's storage."""

from collections.abc import Iterator
from contextlib import contextmanager

from leapjet.config import SampleConfig
from leapjet.inference.warmup.parameters import WarmStart
from leapjet.results.layout import ResultLayout
from leapjet.results.storage import MemoryStorage, Storage


@contextmanager
def open_storage(layout: ResultLayout, warm_start: WarmStart | None) -> Iterator[Storage]:
    """Open the store that the user has named, and lock it; or else make room in memory."""
    if layout.config.store is None:
        yield MemoryStorage(layout)
        return
    # Zarr takes a moment to import, which a fit without a store is spared.
    from leapjet.results.store.folder import Folder
    from leapjet.results.store.matching import Description
    from leapjet.results.store.storage import ZarrStorage

    with Folder(layout.config.store).held() as folder:
        yield ZarrStorage(layout, folder, Description(layout, warm_start))


def continues_store(config: SampleConfig) -> bool:
    """Tell whether these settings name a store that was begun on their kind of device."""
    if config.store is None:
        return False
    from leapjet.results.store.matching import was_begun_with

    return was_begun_with(config.store, config)
