"""The readers of each kind of tokenizer file."""
