"""Read annotations in the formats in which they are published."""
