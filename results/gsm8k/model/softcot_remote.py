"""Lets `trust_remote_code=True` find SoftCoT. The code is in the installed softcot_hf package."""

from softcot_hf import SoftCoTConfig, SoftCoTForCausalLM  # noqa: F401
