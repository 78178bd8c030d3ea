"""What a run shows: console summaries and plots."""
