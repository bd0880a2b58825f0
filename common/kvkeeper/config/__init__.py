"""What a cache config means: defaults, limits, and where each tensor lies."""
