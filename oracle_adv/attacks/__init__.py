"""Objectives, step rules and the search."""
