"""The Prometheus alert rules, and the settings that tune them."""
