"""Engines and libraries on kvkeeper. Each is imported only on use."""
