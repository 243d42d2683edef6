"""Files on disk. Every write is atomic, and nothing is pickled."""
