"""Cutting a graph into fusion groups, and the keys of those groups."""
