"""Triton kernels for tensor cores. Import a module of them once `launch.is_available` says so."""
