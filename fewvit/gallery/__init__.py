"""Looking after the enrolled photos: edits, undo, sync, the inbox and review."""
