"""The chat layer, which knows no protocol: content, reasoning and tool calls in, the same out.

An adapter builds a `ChatRequest` (request.py). `prepare_chat` (prompt.py) turns that into token
ids, a grammar and stop settings. An `OutputParser` (output.py) turns each reply into `ChatDelta`s.
"""
