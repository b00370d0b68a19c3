"""The CPU backend, which users know as the `native` engine."""
