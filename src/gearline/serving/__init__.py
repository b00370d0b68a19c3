"""Queues of runs, for many callers and for streams of inputs."""
