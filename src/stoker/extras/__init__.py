"""Optional pieces. To drop one, delete its module, its YAML file and its test."""
