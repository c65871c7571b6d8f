"""The ops' arithmetic, in a file for each file of `halfmax.ops`, and the building blocks that they share."""
