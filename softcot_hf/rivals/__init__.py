"""The methods that SoftCoT is measured against: SoftCoT++, prompt tuning, LoRA and Coconut."""
