"""Tracing and compiling, and running a batch in chunks on cores and devices."""
