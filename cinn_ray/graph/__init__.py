"""The tensor graph that every front end builds, and its reference evaluator."""
