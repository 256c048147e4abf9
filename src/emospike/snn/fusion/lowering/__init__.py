"""Turn the trace of a step into a `Plan`: passes over neurons, projections, and learning rules."""
