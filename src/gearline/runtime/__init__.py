"""Runs a program: the image, the thread pool, memory and the run loop."""
