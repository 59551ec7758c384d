"""The sets of inputs that an attack may reach."""
