"""Folders and label files -> examples; files -> pixels."""
