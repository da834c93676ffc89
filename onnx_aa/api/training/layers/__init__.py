"""Takes a model's layers out of its graph, so that a library's own can run in their place.

`tensors` follows an operand back to what the file stores, `sites` recognises the layers, and
`paths` names them. `layout` turns those into plain data and replaces their nodes by the ones of
`calls`. `origins` knows how to write the layers' tensors back.
"""
