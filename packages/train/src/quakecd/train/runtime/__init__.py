"""Batches, updates, logs, and the one loop that every stage runs in."""
