"""Schedules, deadlines, backoff and health for every collector."""
