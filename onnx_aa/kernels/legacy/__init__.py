"""Forms of operators from before the standard dropped them, or took them up."""
