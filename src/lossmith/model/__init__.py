"""Models: the objective, fitting, the predictive distribution, inference and storage."""
