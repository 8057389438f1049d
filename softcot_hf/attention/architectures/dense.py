"""Ordinary decoders. `gemma3` is Gemma 3 from 4B up, whose vision tower is not used."""

MODEL_TYPES = "gemma gemma3 gemma3_text gpt2 granite llama mistral olmo2 phi3 qwen2 qwen3 smollm3".split()
