"""Losses, the optimiser, and updates on given pairs."""
