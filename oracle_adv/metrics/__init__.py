"""Local metrics, diagnostics and statistics."""
