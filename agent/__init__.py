"""Follows training jobs: the model, tracking, the store, readers and platform sources."""
