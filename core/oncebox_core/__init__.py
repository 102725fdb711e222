"""What dispatchers and the service share: the lifecycle, the catalog, the store and operations."""
