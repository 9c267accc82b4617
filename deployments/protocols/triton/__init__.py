"""The protocols of Triton with TensorRT-LLM, as adapters onto the engine's one request type."""
