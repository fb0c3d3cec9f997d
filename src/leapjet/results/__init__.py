"""What the user sees: the DataTree, the store, progress and warnings."""
