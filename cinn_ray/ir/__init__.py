"""The loop IR, shared by all targets."""
