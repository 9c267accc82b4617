"""Decides which tokens each step computes, and which cache blocks hold them."""
