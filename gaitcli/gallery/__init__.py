"""Storage and search of enrolled people: one SQLite file, and a FAISS index derived from it."""
