"""Errors, the console, paths, hashes and facts about the host."""
