"""The NumPy fallback, which users know as the `host` engine."""
