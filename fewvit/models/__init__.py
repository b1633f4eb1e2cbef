"""A backbone with a head, and its folder."""
