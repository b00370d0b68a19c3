"""Runs a program: the image, the worker team, memory and the run loop."""
