"""Real models, and the programs that time them."""
