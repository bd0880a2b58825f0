"""Logs, counters and Prometheus metrics."""
