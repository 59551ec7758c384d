"""Solvers and models that run outside JAX."""
