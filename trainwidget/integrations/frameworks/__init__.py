"""What the adapters for Lightning and Hugging Face share."""
