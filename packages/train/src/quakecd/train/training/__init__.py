"""Batches, the optimiser, logs, validation, and the one training loop."""
