"""Lowers a graph to a plan, and runs or compiles that."""
