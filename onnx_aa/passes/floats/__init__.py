"""Gives a model's floats another type, as `float_dtype=` asks."""
