"""Operators in the forms that CPU kernels compute, with their weights packed."""
