"""What the libraries need to run where they were not meant to. Imports nothing else of this project."""
