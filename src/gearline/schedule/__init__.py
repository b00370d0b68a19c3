"""Turns a graph into jobs: decides what is fused, what is a view, and where segments end."""
