"""Pixels in and out: rasters, labels, data sets and generated scenes. Internal."""
