"""Follows training jobs: the model, tracking, the store, readers and platform sources."""

VERSION = "0.1.0"
