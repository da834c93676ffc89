"""Element types, errors, limits, the context, backends and transfers: what all else stands on."""
