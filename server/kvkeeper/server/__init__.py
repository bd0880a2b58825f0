"""The process that owns the caches."""
