"""What the library shares with dispatchers and the service. It is not for applications, and may change."""
