"""One file a reader. Each says which files it takes, and `listing` chooses among them."""
