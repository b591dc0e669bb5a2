"""Layouts, parameter marks, placement, gradient sync and collectives."""
