"""A model as a function of its weights, and its trained weights back in ONNX.

`keys` names the stored tensors, `cut` takes a part of a graph, and `split` takes the weights out of
that part. `layers` takes whole layers out too. `function` runs what is left, in the mode that
`modes` gives it, and `save` writes files.
"""
