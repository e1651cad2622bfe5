"""Benchmarks of the whole daemon, with durable state and tracing on, beside its peers."""
