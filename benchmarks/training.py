"""Training speed and memory of the stock `Trainer`, against a plain loop that takes the same steps."""

import copy
import tempfile
from argparse import Namespace
from typing import Any, cast

import torch
from harness import Measured, load, make_parser, measure
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorForSeq2Seq, PrinterCallback, Trainer, TrainingArguments

from softcot_hf import SoftCoTForCausalLM, tokenize_example
from softcot_hf.engine.spans import without_cudnn_attention
from softcot_hf.methods.softcot import SoftCoT

Rows = list[dict[str, Any]]
BATCH, RATE = 8, 5e-5


def examples(model: SoftCoTForCausalLM, rows: Rows) -> list[dict[str, list[int]]]:
    return [tokenize_example(model.tokenizer, row["question"], row["answer"], row["rationale"]) for row in rows]


@without_cudnn_attention()
def plain_loop(model: SoftCoTForCausalLM, rows: Rows, epochs: int) -> float:
    """Both models over the whole padded batch, with full logits. Gives the mean loss."""
    device, count, losses = model.backbone.device, model.config.num_thoughts, []
    optimizer = torch.optim.AdamW(model.projector.parameters(), RATE, weight_decay=0)
    for first in list(range(0, len(rows), BATCH)) * epochs:
        part = rows[first : first + BATCH]
        batch = DataCollatorForSeq2Seq(model.tokenizer)(examples(model, part)).to(device)
        read = [torch.tensor(model.reader.assistant_ids(row["question"], count), device=device) for row in part]
        with torch.no_grad():  # padded on the right, which no earlier token sees
            hidden = model.assistant(pad_sequence(read, True), output_hidden_states=True).hidden_states[-1]
        states = torch.stack([row[len(ids) - count : len(ids)] for row, ids in zip(hidden, read, strict=True)])
        loss = model.backbone(
            inputs_embeds=model.embed(batch.input_ids, model.projector(states.float())),
            attention_mask=batch.attention_mask,
            position_ids=(batch.attention_mask.cumsum(1) - 1).clamp_min(0),
            labels=batch.labels,
            use_cache=False,
        ).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.projector.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return sum(losses) / len(losses)


def stock_trainer(model: SoftCoTForCausalLM, rows: Rows, epochs: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            num_train_epochs=epochs,
            per_device_train_batch_size=BATCH,
            learning_rate=RATE,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=model.backbone.device.type == "cpu",
        )
        data = examples(model, rows)
        model.cache_prompts(data if epochs > 1 else ())
        trainer = Trainer(model, args, DataCollatorForSeq2Seq(model.tokenizer), data)
        trainer.remove_callback(PrinterCallback)
        return trainer.train().training_loss


def run(loop: Any, model: SoftCoTForCausalLM, rows: Rows, epochs: int, args: Namespace) -> Measured:
    """Each run starts from the same weights, with no cached states."""
    weights = copy.deepcopy(model.projector.state_dict())
    cast(SoftCoT, model.method).cached_states.clear()
    measured = measure(lambda: loop(model, rows, epochs), args.device)
    model.projector.load_state_dict(weights)
    model.cache_prompts(())
    print(f"  {loop.__name__}, {len(rows)} rows, {epochs} epochs: {measured}, loss {measured.result:.5f}", flush=True)
    return measured


def three_epochs(model: SoftCoTForCausalLM, rows: Rows, args: Namespace) -> None:
    ours = run(stock_trainer, model, rows[: args.rows], 3, args)
    # The plain loop keeps nothing between steps, so a part of it gives the time of the whole.
    plain = run(plain_loop, model, rows[: args.rows : args.every], args.plain_epochs, args)
    whole = plain.seconds * args.every * 3 / args.plain_epochs
    print(f"  {whole / ours.seconds:.2f} times as fast, in {ours.mebibytes / plain.mebibytes:.2f} of the memory")


def scaling(model: SoftCoTForCausalLM, rows: Rows, args: Namespace) -> None:
    """The larger run repeats the smaller one's rows, so that they are equally long, numbered so that none is cached."""
    many = [row | {"question": f"{i}. {row['question']}"} for i in range(10) for row in rows[:BATCH]]
    small, large = (run(stock_trainer, model, part, 1, args) for part in (many[:BATCH], many))
    print(f"  {large.seconds / small.seconds:.1f} times the time")


WORKS = {"epochs": three_epochs, "scaling": scaling}

if __name__ == "__main__":
    parser = make_parser(__doc__, list(WORKS))
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--every", type=int, default=1, help="Time the plain loop on every nth row.")
    parser.add_argument("--plain-epochs", type=int, default=3, help="Time the plain loop for this many epochs.")
    arguments = parser.parse_args()
    loaded, all_rows = load(arguments, "train")
    print("warm-up")
    run(stock_trainer, loaded, all_rows[:1], 1, arguments)
    for work_name in arguments.work:
        print(work_name, flush=True)
        WORKS[work_name](loaded, all_rows, arguments)
