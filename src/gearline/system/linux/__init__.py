"""The primitives of `system` on Linux."""
