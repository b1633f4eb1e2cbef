"""Embedding images: in torch, or through an exported graph with no torch at all."""
