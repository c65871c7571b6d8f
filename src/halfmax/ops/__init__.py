"""One file for each family of ops: its public functions, declarations and formulas."""
