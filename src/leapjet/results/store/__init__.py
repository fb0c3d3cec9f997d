"""This package writes a result to Zarr as the run goes. docs/store-format.md gives the format."""
