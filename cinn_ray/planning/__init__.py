"""From a graph to the plan that serves it and the shapes to tune it on."""
