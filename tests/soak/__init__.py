"""Runs the toy model through seeded kills, stops and cuts: `python -m tests.soak`."""
