"""The native engine and the host engine."""
