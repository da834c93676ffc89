"""From an operator's name and arguments to a call of its kernel."""
