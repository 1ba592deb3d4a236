"""What weights files and configs tell of a model: its names, shapes, ties and order."""
