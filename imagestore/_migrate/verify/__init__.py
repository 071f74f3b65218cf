"""`verify --against`: compares a store with the sources, labels and annotations that it was migrated from."""
