"""Label files. Each layout has one reader, which turns a `Source` into a `Listing` of rows."""
