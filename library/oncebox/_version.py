"""The release. Both distributions take their version from here."""

VERSION = "0.1.0"
