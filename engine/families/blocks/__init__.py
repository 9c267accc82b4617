"""The kinds of block that a layer is made of, as data: their sizes, and where their weights are.

Each has a module in `engine/model/layers` that runs it. The defaults are Llama's.
"""
