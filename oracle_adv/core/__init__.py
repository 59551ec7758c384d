"""Pytrees, norms, error measures, status codes and argument checks."""
