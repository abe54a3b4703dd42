"""The resumable loader."""
