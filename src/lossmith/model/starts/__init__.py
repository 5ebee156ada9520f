"""Start values."""
