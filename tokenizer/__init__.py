"""Text to token ids and back, and the chat format. Nothing here imports torch."""
