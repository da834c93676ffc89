"""A seeded search for disagreements: `python -m scripts.differential --help`."""
