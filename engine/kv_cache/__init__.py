"""Which sequence holds each block of the KV cache. It knows no tensors."""
