"""Fusion groups written by hand in Python."""
