"""A model as a function of its weights, and its trained weights back in ONNX.

`split` names the stored tensors, and takes them out of a graph or a part of one. `layers` takes
whole layers out too. `function` runs what is left, in the mode that `modes` gives it, and `save`
writes files.
"""
