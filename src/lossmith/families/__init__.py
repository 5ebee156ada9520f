"""Families: noise assumptions, each declared by one symbolic log-density."""
