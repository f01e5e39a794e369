"""Paddle's saved inference models, read without importing paddle."""
