"""Provides process groups, collectives and their gradients, and reads that wait for no device."""
