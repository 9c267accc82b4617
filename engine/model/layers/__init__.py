"""A module for each kind of block. It loads the block's weights, and runs it."""
