"""llama.cpp as a peer: a Llama-shaped model as a Q8_0 file, timed by `llama-batched-bench`."""

import json
import subprocess
from pathlib import Path
from typing import Any

import gguf
import torch


def write_q8_0(model: Any, path: Path) -> None:
    """The weights alone. The benchmark feeds random ids, so it needs no tokenizer."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names, kind = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for name, weight in model.named_parameters():
        values, name = weight.float().numpy(), str(names.get_name(name, (".weight",)))
        if values.ndim == 1:
            writer.add_tensor(name, values)
        else:
            writer.add_tensor(name, gguf.quants.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds(program: str, path: Path, rows: int, prompt_tokens: int, new_tokens: int) -> float:
    """To read `rows` prompts and write their replies together, with as many threads as torch has."""
    sizes = {"-npl": rows, "-npp": prompt_tokens, "-ntg": new_tokens, "-c": rows * (prompt_tokens + new_tokens + 8)}
    flags = [str(part) for pair in (sizes | {"-t": torch.get_num_threads(), "-m": path}).items() for part in pair]
    done = subprocess.run([program, *flags, "--output-format", "jsonl"], capture_output=True, text=True, check=True)
    return json.loads(next(line for line in (done.stdout + done.stderr).splitlines() if line.startswith("{")))["t"]
