"""LightningModules, plain networks and optimisers."""
