"""What dispatchers and the service share, with a module or a folder for each feature."""
