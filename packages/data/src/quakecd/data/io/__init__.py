"""Reading and writing rasters, labels and vector layers."""
