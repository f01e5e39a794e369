"""A group and a schedule in, loop IR out."""
