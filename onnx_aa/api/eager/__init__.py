"""Eager calls: one operator at a time, on the user's arrays."""
