"""Guards for the two promises to users: released programs keep working, and stored data opens."""
