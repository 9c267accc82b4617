"""A server's settings, from flags and files."""
