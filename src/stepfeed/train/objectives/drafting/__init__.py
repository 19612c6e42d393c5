"""What the objectives that train a drafter share: its teacher, its vocabulary, its files, and its measurement."""
