"""Labelled data in any of its forms, as lists of examples."""
