"""A backbone speaking the mask language: its prompt, grammar, sampling and scoring. Arrays only, no files."""
