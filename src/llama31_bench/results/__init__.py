"""Reading logs and run folders. Nothing here imports torch."""
