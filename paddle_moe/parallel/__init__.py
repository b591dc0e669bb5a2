"""Layouts, parameter marks, gradient sync and collectives."""
