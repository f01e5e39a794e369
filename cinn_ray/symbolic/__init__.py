"""Dim expressions, their constraints, and the buckets that sizes fall into."""
