"""Train a projector of your own with the stock Trainer, save it, and load it again.

python examples/own_projector.py --output-dir my-mlp
"""

from argparse import ArgumentParser

from torch import Tensor, nn
from transformers import AutoModel, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from softcot_hf import SoftCoTForCausalLM, load_task, register_projector, tokenize_example


class MLPProjector(nn.Module):
    """The assistant's states are far larger than token embeddings, so they are normalised first."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(in_features), nn.Linear(in_features, 256), nn.GELU(), nn.Linear(256, out_features)
        )

    def forward(self, states: Tensor) -> Tensor:
        return self.layers(states)


register_projector("mlp", MLPProjector)  # a program that loads the model needs this line too

parser = ArgumentParser(description=__doc__)
parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--assistant", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--max-steps", type=int, default=40)
parser.add_argument("--output-dir", required=True)
flags = parser.parse_args()

model = SoftCoTForCausalLM.from_models(flags.backbone, flags.assistant, projector_init="mlp")
rows = load_task("demo", split="train")
data = [tokenize_example(model.tokenizer, row["question"], row["answer"], row["rationale"]) for row in rows]
args = TrainingArguments(flags.output_dir, max_steps=flags.max_steps, learning_rate=1e-3)
Trainer(model, args, train_dataset=data, data_collator=DataCollatorForSeq2Seq(model.tokenizer)).train()
model.save_pretrained(flags.output_dir)

model = AutoModel.from_pretrained(flags.output_dir)
print(model.solve(["A crate holds 6 jars. How many jars are in 7 crates?"], max_new_tokens=64)[0].chains[0].text)
