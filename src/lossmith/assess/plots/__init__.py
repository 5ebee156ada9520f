"""Pictures of a fit and of its checks. Each function draws on the axes that it is given, and returns them."""
