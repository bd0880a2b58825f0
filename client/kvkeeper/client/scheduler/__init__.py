"""The scheduler's clients: blocking, asyncio, and one for several ranks."""
