"""Atomic writes, and the versioned formats of our own files."""
