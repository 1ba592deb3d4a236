"""LoRA and its relatives: their names, their structure, and what they add to a weight."""
