"""Tune a prompt that holds one worked example, with the stock Trainer.

python examples/train.py --output-dir softcot-model
"""

from argparse import ArgumentParser

from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from softcot_hf import SoftCoTForCausalLM, load_task, tokenize_example

parser = ArgumentParser(description=__doc__)
parser.add_argument("--backbone", default="ibm-granite/granite-4.0-350m")
parser.add_argument("--assistant", help="A model whose thoughts about each question are added. Default: none.")
parser.add_argument("--data", default="wages", help="A task, or a file of yours.")
parser.add_argument("--num-examples", type=int, default=1, help="The first rows become worked examples.")
parser.add_argument("--max-steps", type=int, default=40)
parser.add_argument("--output-dir", default="softcot-model")
args = parser.parse_args()

rows = load_task(args.data, split="train").to_list()
examples, rows = rows[: args.num_examples], rows[args.num_examples :]
model = SoftCoTForCausalLM.from_models(args.backbone, args.assistant, examples=examples)
tokenizer = model.tokenizer
data = [
    tokenize_example(
        tokenizer, row["question"], row["answer"], row["rationale"], earlier_turns=row.get("earlier_turns", ())
    )
    for row in rows
]
settings = TrainingArguments(args.output_dir, max_steps=args.max_steps, logging_steps=10)
trainer = Trainer(model, settings, train_dataset=data, data_collator=DataCollatorForSeq2Seq(tokenizer))
trainer.train()
trainer.save_model()
