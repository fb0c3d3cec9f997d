"""What `check` looks at, and the report that it gives."""
