"""The kvkeeper command."""
