"""Which rows each model trains on, and the collection of its held-out errors."""
