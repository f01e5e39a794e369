"""Decoding with a key-value cache that stays in place."""
