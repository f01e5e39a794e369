"""Whether this machine can do what the commands ask of it. Each check does the thing, on a tiny scale."""
