"""Read and write snapshots: our format and runs on any store, and other tools' formats."""
