"""Builds dashboards/grafana/*.json with grafana-foundation-sdk. For development only."""
