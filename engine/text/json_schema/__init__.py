"""Turns a JSON schema, as Pydantic or Zod writes it, into one that llguidance enforces."""
