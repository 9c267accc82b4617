"""Replica groups on Ray: their placement, their rank actors, and a local Ray to run them."""
