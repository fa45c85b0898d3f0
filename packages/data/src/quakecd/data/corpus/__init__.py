"""A QUAKE-CoT corpus: how it is built, curated, stored and read."""
