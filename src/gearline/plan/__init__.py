"""Decides what runs when, and where each value lives."""
