"""Takes a model's layers out of its graph, so that a library's own can run in their place.

`sites` follows an operand back to what the file stores, `patterns` recognises the layers, and
`paths` names them. `layout` turns those into plain data and replaces their nodes by the ones of
`calls`. `origins` records which stored tensor each parameter is, and writes it back.
"""
