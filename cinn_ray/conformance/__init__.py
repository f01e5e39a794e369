"""The checks that a family of devices must pass."""
