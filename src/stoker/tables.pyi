from .readers.tables.rows import read_text as read_text
