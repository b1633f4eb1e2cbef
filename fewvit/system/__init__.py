"""The machine and its libraries. Nothing here knows about images, heads or indexes."""
