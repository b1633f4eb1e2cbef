"""From vectors to answers, on one revision of an index."""
