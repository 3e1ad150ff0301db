"""The stages, the methods made of them, the fuser and its file."""
