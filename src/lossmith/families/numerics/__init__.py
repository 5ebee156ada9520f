"""What a family does not state in closed form, computed from its log-density."""
