"""What a long-lived process needs: settings, signals, probes and its database."""
