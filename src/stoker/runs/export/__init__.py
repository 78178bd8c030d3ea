"""A model for use without this project: its files, its scripts, and the check of both."""
