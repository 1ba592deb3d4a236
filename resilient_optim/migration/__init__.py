"""Plan how saved state maps to another model, optimizer or precision, with no I/O of its own."""
