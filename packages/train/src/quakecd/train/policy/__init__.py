"""The model speaking the mask language: its prompt, sampling, scoring, and the `Detector`."""
