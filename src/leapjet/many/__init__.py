"""Many fits of one model on different data, in this process or on an executor."""
