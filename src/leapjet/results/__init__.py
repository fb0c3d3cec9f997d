"""What the user sees: the DataTree, progress and warnings."""
