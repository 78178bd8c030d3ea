from .textfile import read_text as read_text
