"""Pure functions from observations to jobs, counters and spans. The clock is passed in."""
