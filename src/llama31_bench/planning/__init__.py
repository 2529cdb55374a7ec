"""What a run would log, need and take. Nothing here imports torch or reads data."""
