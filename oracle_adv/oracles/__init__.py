"""The oracle protocol, its wrappers and tasks, and the error operator."""
