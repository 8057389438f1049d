"""Train a projector with the stock Trainer.

python examples/train.py --output-dir softcot-model
"""

from argparse import ArgumentParser

from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from softcot_hf import SoftCoTForCausalLM, load_task, tokenize_example

parser = ArgumentParser()
parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--assistant", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", default="demo", help="A task such as gsm8k, or a file of yours.")
parser.add_argument("--max-steps", type=int, default=40)
parser.add_argument("--output-dir", default="softcot-model")
args = parser.parse_args()

model = SoftCoTForCausalLM.from_models(backbone=args.backbone, assistant=args.assistant, num_thoughts=4)
tokenizer = model.tokenizer
task = load_task(args.data, split="train")
data = task.map(
    lambda row: tokenize_example(tokenizer, row["question"], row["answer"], row["rationale"]),
    remove_columns=task.column_names,
)
settings = TrainingArguments(args.output_dir, max_steps=args.max_steps, logging_steps=10)
trainer = Trainer(model, settings, train_dataset=data, data_collator=DataCollatorForSeq2Seq(tokenizer))
trainer.train()
trainer.save_model()
