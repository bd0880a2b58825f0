"""The client's side of the prefix index: snapshots of it, and the reads that produce them."""

from kvkeeper.client.index.snapshot import Index

__all__ = ["Index"]
