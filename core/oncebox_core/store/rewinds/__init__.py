"""What the outbox keeps in order to notice that it has gone back in time, and what may be lost."""
