"""Metrics, oracles and whole scenes. It takes any predictor as a callable, and knows no model. Internal."""

__all__: list[str] = []
