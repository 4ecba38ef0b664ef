"""What a user logs: numbers, and the images and texts that are called samples."""
