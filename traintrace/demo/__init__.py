"""Simulated platforms for the demo, the tests and the benchmarks.

Nothing here imports the agent or the exporters, so the simulator is an independent oracle.
"""
