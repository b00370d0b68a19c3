"""Kernels, written against the builder."""
