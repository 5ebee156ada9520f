"""The public functions and `Fit`. They translate arguments and hold no statistics."""
