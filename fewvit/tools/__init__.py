"""What a user does with an index or a model: measure, check, show and export."""
