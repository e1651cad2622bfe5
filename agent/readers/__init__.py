"""The edges: files, child processes and HTTP. They know no platform."""
