"""Sequences, optionals and control flow."""
