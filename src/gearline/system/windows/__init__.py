"""The primitives of `system` on Windows."""
