"""Adapters for other people's optimizers, reducers and wrappers.

They stand above the core of a step, which imports none of them and gets a StepContext instead.
"""
