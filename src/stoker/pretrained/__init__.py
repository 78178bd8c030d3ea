"""What pretrained models expect of their inputs, and loading them from the Hugging Face hub."""
