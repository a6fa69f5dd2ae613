"""A rank's data: the only access to X, and the moments that one read of it gives."""
