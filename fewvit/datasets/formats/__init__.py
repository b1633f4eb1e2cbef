"""Label files: one reader for each format, and the column rules that tables share."""
