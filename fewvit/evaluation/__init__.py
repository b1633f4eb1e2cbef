"""Measuring, checking and showing what a model or an index does."""
