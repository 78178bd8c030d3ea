"""Tables in any format: finding their form, choosing their columns, and reading their rows."""
