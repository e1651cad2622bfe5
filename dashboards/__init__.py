"""Grafana dashboards and Prometheus rules, and what fills in a site's own values."""
