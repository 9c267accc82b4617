"""The operations that a model step is made of, behind `interface.Kernels`.

This file imports nothing: transformers loads any top-level `kernels` package that it can see,
and from the repository's root it sees this one.
"""
