"""Pixels in and out: rasters, labels, data sets and generated scenes. Internal."""

__all__: list[str] = []
