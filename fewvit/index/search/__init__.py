"""Finding a query's best classes and its nearest photos."""
