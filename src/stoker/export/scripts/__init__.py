"""What is copied beside an exported model. These import nothing of the engine or of torch."""
