"""Adapts our clip and optimizers to other people's optimizers, reducers and wrappers.

These adapters stand above the core of a step, which imports none of them and gets a StepContext
instead.
"""
