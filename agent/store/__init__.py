"""Durable state, in SQLite. One thread owns a `Store`."""
