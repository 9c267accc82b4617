"""Model families. Each turns its config into a `ModelSpec`, and has `Conventions` for text."""
