"""Mixtures of experts that route each token by itself. Granite 4 runs packed only if it has no Mamba layers."""

MODEL_TYPES = ["granitemoehybrid", "mixtral", "qwen3_moe"]
