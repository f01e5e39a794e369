"""Serving a planned model from compiled kernels."""
