"""What a user does to an index or a model: measure, check, show and export."""
