"""A result that is written to Zarr as the run goes. docs/store-format.md describes the format."""
