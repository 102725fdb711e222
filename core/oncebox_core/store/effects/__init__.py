"""Effects: their queue, their moves and what they wait for."""
