"""What outlives every engine: the arena, what each block holds, and the prefix index."""
