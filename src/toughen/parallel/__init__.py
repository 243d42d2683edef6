"""Process groups and data parallelism."""
