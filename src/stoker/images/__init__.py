"""Images: finding them, decoding them and augmenting them. Workers import this package."""
