"""Changes a running engine's adapters and weights, on all of its ranks or on none."""
