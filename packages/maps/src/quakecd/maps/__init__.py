"""A scene through any predictor: windows, maps and polygons. It knows no model. Internal."""

__all__: list[str] = []
