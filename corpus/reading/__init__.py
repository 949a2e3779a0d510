"""From users' files to documents and conversations."""
