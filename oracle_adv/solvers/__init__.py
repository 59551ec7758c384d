"""The built-in solvers, and the bases for your own equations."""
