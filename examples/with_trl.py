"""Train a projector with trl: by imitation with `SFTTrainer`, and then by reward with `GRPOTrainer`.

python examples/with_trl.py --output-dir trl-projector
"""

from argparse import ArgumentParser
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModel
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from softcot_hf import SoftCoTForCausalLM, is_correct, load_task


def right(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [float(is_correct(own[0]["content"], gold, "number")) for own, gold in zip(completions, answer, strict=True)]


parser = ArgumentParser(description=__doc__)
parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--assistant", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--max-steps", type=int, default=20, help="For each of the two trainers.")
parser.add_argument("--output-dir", required=True)
flags = parser.parse_args()

model = SoftCoTForCausalLM.from_models(flags.backbone, flags.assistant)
model.print_trainable_parameters()
data = Dataset.from_list(
    [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": f"{row['rationale']}\nThe answer is {row['answer']}."}],
            "answer": row["answer"],
        }
        for row in load_task("demo", "train")
    ]
)
shared = {"output_dir": flags.output_dir, "max_steps": flags.max_steps, "use_cpu": not torch.accelerator.is_available()}

# The model's own tokenizer places the slots. Learning from its own samples needs far smaller steps than imitation.
SFTTrainer(model, SFTConfig(learning_rate=5e-5, **shared), train_dataset=data, processing_class=model.tokenizer).train()
args = GRPOConfig(learning_rate=6e-7, max_completion_length=48, **shared)
trainer = GRPOTrainer(model, right, args, data.remove_columns("completion"), processing_class=model.tokenizer)
trainer.train()
trainer.save_model()

print(AutoModel.from_pretrained(flags.output_dir).solve(["What is 6 times 7?"], max_new_tokens=48)[0].chains[0].text)
