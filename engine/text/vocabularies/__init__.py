"""One class for each kind of tokenizer file."""
