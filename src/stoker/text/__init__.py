"""Labelled texts: finding and reading tables, tokenising, padding and streaming."""
