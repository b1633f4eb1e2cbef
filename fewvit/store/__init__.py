"""The index file: its schema, all SQL, its typed records and its migrations."""
