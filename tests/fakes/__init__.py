"""Fakes of what Paddle 3.3 has only on a GPU: half types, AMP, NCCL, and fleet's operators.

They patch Paddle, for the rest of the process, and never a name of paddle_moe. To run a script on
them, put run.py in front of it: python tools/launch.py 2 tests/fakes/run.py script.py
"""
