"""Writes a program's plan: memory offsets, streams, and the steps that start tasks."""
