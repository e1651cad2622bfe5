"""The metric table, and the scrape made from it."""
