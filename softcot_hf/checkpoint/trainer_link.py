"""Getting a stock `Trainer`'s settings into the model card.

The Trainer tells a model nothing of itself, and `Trainer.push_to_hub` overwrites the model's card with its own. It has
no hook for either that works without the user's help. So when a Trainer calls the model, the model finds it on the
call stack. Only that one Trainer is touched, and if none is found the card merely lacks the settings.
"""

import inspect
from typing import Any


def link_trainer(model: Any) -> None:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "transformers.trainer":
            trainer = frame.f_locals.get("self")
            if getattr(trainer, "model", None) is model:
                _link(model, trainer)
            return
        frame = frame.f_back


def _link(model: Any, trainer: Any) -> None:
    args = trainer.args
    if trainer.is_in_train:
        earlier = dict(model.config.training or {})
        earlier.pop("validation", None)  # the verdict on weights that are now changing
        model.config.training = earlier | {
            "learning_rate": args.learning_rate,
            "lr_scheduler": args.lr_scheduler_type.value,
            "optimizer": args.optim.value,
            "batch_size": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            "steps": trainer.state.max_steps,
            "seed": args.seed,
        }
    if "create_model_card" not in vars(trainer):
        stock = trainer.create_model_card

        def create_model_card(*positional: Any, **named: Any) -> None:
            stock(*positional, **named)
            if trainer.is_world_process_zero():
                model.write_card(args.output_dir, trainer.hub_model_id)

        trainer.create_model_card = create_model_card
