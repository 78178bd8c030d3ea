"""Worked examples to copy. Nothing else imports them."""
