"""Put effects and figures into words, for the command line and the console."""
