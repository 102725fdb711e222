"""What the library shares with dispatchers and the service. It is not for applications, and may change."""

# Both distributions take their version from here.
VERSION = "0.3.0"
