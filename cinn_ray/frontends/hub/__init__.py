"""Models of the Hugging Face hub, and folders in its format."""
