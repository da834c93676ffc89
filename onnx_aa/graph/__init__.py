"""Models: loading, rewriting, lowering to bound steps, and the run loop."""
