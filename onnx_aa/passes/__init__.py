"""From graph to graph: what is known before a run, and the rewrites that use it."""
