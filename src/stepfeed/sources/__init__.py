"""Finding files, cutting them into chunks, and parsing records."""
