"""The release. Both distributions take their version from here."""

VERSION = "0.3.0"
