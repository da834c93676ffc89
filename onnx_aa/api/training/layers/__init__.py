"""Takes a model's layers out of its graph, so that a library's own can run in their place.

`patterns` recognises the layers, and `sites` says what the file stores for each and where it was in
the exported module. `layout` turns those into plain data and replaces their nodes by the ones of
`calls`. `origins` records which stored tensor each parameter is, and writes it back.
"""
