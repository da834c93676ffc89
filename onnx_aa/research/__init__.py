"""Tools for studying models and operators: tracing, comparing, explaining and testing."""
