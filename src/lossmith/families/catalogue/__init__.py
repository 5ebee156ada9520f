"""The built-in families. The registry finds every family, and every `ALIASES`, in these modules."""
