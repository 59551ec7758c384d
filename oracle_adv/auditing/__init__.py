"""The audit: its limits, its stages and its result."""
