"""The built-in heads, one method a file. They register as any other package does."""
