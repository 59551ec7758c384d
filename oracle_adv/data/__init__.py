"""Readers for users' data files, and the making of our own."""
