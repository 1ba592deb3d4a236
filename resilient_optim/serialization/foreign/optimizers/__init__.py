"""Tell which optimizer wrote a `state_dict`, and declare its slots in our terms."""
