"""Gearline."""
