"""Tools for people who write heads."""
