"""What learns from all solves so far: stand-ins for the solver, and the guided attack."""
