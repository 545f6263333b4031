"""Shared utilities: errors, validation, file I/O, parallelism, arrays and the cache."""
