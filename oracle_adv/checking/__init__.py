"""Checks of a user's solver and of stored outputs."""
