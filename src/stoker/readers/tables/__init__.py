"""Tables in any format: find their format and their columns, and read their rows."""
