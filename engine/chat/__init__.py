"""Conversations in, and content, reasoning and tool calls out. It knows no protocol."""
