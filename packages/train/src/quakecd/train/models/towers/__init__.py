"""Vision layers of our own, which belong to no family."""
