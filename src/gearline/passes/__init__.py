"""Rewrites of the graph, one to a file. `pipeline.py` lists them."""
