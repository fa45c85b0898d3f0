"""The `quakecd` command: arguments in, text out."""
