"""What exists, what it is labelled, and where it goes: folders, tables and the manifest."""
