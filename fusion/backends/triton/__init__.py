"""The Triton back end. Each kernel mirrors the operation of the same name in `csrc/ops`, where the maths is explained.

The kernels have no type annotations, because Triton interprets annotations as specialisation directives.
"""
