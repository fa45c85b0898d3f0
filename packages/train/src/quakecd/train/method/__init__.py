"""The paper's method, one file for each step."""
