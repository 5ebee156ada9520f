"""Training networks and boosted trees."""
