"""Quantised tensors and packed weights."""
