"""From a recipe and photos to a new index."""
