"""Reasoning traces: from a template, from a teacher model, or imported."""
