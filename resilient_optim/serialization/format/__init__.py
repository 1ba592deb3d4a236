"""The files of one checkpoint: the manifest and its safetensors shards."""
