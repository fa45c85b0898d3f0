"""Models and runs as they are stored."""
