"""The peak memory of `softcot export --standalone`, on random weights in the shape of Llama 3.1 8B.

The whole model has 32 layers, and takes 16 GB of disk twice over. Fewer layers leave the embedding table as it is.
"""

import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from softcot_hf import SoftCoTForCausalLM

SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
EXAMPLE = {"question": "Dan has 2 pens and gets 5. How many?", "answer": "7", "rationale": "2 + 5 = 7."}
# Linux's peak counts the mapped files that were read. A child's `ru_maxrss` would start from this process's.
EXPORT = """
import sys
from softcot_hf.cli import main
main(sys.argv[1:])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def write_backbone(folder: Path, layers: int, tokenizer: str) -> None:
    """In bf16 and in one file, which is the hardest case for a reader that maps it."""
    config = LlamaConfig(**SHAPE, num_hidden_layers=layers, dtype="bfloat16", architectures=["LlamaForCausalLM"])
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in AutoModelForCausalLM.from_config(config).state_dict().items()}
    noise = (0.02 * torch.randn(2**24)).bfloat16()
    weights = {
        name: noise.repeat(shape.numel() // 2**24 + 1)[: shape.numel()].view(shape) for name, shape in shapes.items()
    }
    config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_backbone(backbone := Path(name, "backbone"), args.layers, args.tokenizer)
        size = (backbone / "model.safetensors").stat().st_size
        for method in ("prompt-tuning", "lora"):
            model = SoftCoTForCausalLM.from_models(backbone, method=method, examples=[EXAMPLE], dtype="bfloat16")
            model.save_pretrained(source := Path(name, method))
            del model
            with tempfile.TemporaryDirectory() as output:
                command, start = ["export", str(source), "--standalone", "--output-dir", output], time.perf_counter()
                printed = subprocess.check_output([sys.executable, "-c", EXPORT, *command], text=True)
                peak, seconds = int(printed.split()[-1]) * 1024, time.perf_counter() - start
            print(
                f"{method}: {peak / 1e9:.2f} GB at the peak, in {seconds:.0f} s, for {size / 1e9:.1f} GB of weights",
                flush=True,
            )


if __name__ == "__main__":
    main()
