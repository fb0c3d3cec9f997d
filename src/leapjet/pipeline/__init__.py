"""What stands behind `sample` and `sample_many`: from their arguments to a result."""
