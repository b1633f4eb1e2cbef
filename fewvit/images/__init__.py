"""Pictures: where they come from, decoding, resizing and extra views."""
