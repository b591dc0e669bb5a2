"""Who holds what: the grid of ranks, and the spec of each parameter."""
