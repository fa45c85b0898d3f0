"""The `quakecd` command: arguments in, text out."""

__all__: list[str] = []
