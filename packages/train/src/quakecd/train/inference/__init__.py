"""Trained models in use: detection, attention maps and export."""
