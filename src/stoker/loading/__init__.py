"""From rows to batches: plans, the cache and the engines. Knows nothing of images or text."""
