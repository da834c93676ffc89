"""Fourier transforms, and the tables that go with them."""
