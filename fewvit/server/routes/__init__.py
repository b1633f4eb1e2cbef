"""The routes. A label holds slashes, so it travels in a query or a body, never in a path."""
