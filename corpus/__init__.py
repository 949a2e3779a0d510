"""From users' files to rows of tokens. Nothing here imports torch."""
