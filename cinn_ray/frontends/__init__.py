"""Readers of model formats. Each only builds a graph."""
