"""Rewrites of the loop IR, one to a file."""
