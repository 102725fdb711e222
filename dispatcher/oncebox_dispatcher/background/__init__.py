"""Work that every dispatcher does beside sending. Any number may do it at once."""
