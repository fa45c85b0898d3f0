"""The one reader and the one writer: rasters, bands, grids, fill, labels and polygons."""
