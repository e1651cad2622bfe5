"""`traintrace jobs` and `traintrace why`, which ask a running daemon."""
