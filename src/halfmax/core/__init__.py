"""What every layer shares: formats, layouts, argument checks and the record that declares an op."""
