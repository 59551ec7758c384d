"""The audit: its setup, its limits, its plan, its stages and its result."""
