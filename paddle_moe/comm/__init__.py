"""Process groups, collectives and their gradients, and reading a device without waiting."""
