"""Export a model and its preprocessing scripts for use without this project, and check both."""
