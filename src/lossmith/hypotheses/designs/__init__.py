"""Design matrices and their products."""
