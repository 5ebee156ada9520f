"""From a family to its loss, and from a loss back to its family."""
