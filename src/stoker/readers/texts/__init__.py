"""The readers of texts: one that tokenises them once, and one that streams them."""
