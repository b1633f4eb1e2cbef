"""The prototype index. Only this package knows SQLite and FAISS."""
