"""Measurements that take too long for the test suite. Run them from a checkout."""
