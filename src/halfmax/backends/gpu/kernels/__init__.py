"""The row ops' arithmetic, in the classes that their declarations name, and the building blocks that they share."""
