"""`aa.map_batches`: a model over Dask arrays."""
