"""Operators that make, convert, reshape and index tensors."""
