"""Tuning a model on the photos that it is to enrol."""
