"""Write `api.md` from the docstrings of the public names: python docs/write_api.py"""

import inspect
from pathlib import Path
from typing import Any

import softcot_hf

PAGE = Path(__file__).with_name("api.md")
MODEL_METHODS = (
    *("from_models", "from_pretrained", "save_pretrained", "push_to_hub", "write_card", "solve", "generate", "forward"),
    *("disable_thoughts", "soft_thoughts", "prompt_embeds", "training_examples", "cache_prompts"),
)
_INTRODUCTION = """\
# API reference

Everything that `softcot_hf` exports. `help(name)` describes each argument, and what is returned.
`python docs/write_api.py` writes this page from the docstrings.
"""


def public_objects() -> dict[str, Any]:
    """The model comes first, with its methods."""
    model = softcot_hf.SoftCoTForCausalLM
    methods = {f"{model.__name__}.{name}": getattr(model, name) for name in MODEL_METHODS}
    return {model.__name__: model, **methods} | {name: getattr(softcot_hf, name) for name in softcot_hf.__all__}


def parameters(thing: Any) -> list[inspect.Parameter] | None:
    """None for a class that extends another library's, whose arguments that library documents."""
    if inspect.isclass(thing) and any(not base.__module__.startswith("softcot_hf") for base in thing.__mro__[:-1]):
        return None
    found = inspect.signature(thing).parameters.values()
    return [parameter.replace(annotation=parameter.empty) for parameter in found if parameter.name != "self"]


def section(name: str, thing: Any) -> str:
    """The name, the signature and the docstring's first paragraph."""
    parts = [f"{'###' if '.' in name else '##'} `{name}`"]
    if (own := parameters(thing)) is not None:
        parts.append(f"```python\n{name.rpartition('.')[2]}{inspect.Signature(own)}\n```")
    return "\n\n".join([*parts, inspect.cleandoc(thing.__doc__).partition("\n\n")[0]]) + "\n"


def page() -> str:
    return "\n".join([_INTRODUCTION, *(section(name, thing) for name, thing in public_objects().items())])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
