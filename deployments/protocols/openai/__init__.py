"""The OpenAI protocol, as an adapter onto the engine's one request type."""
