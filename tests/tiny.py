"""Tiny random models, each family with a tokenizer and a chat format of its own."""

import re

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

from softcot_hf.data.generated import demo_rows, ticket_rows


def chat_format(start, before_role, after_role, end, reply_role="assistant"):
    return (
        f"{{{{ '{start}' }}}}{{% for m in messages %}}"
        f"{{{{ '{before_role}' + ('{reply_role}' if m.role == 'assistant' else m.role) + '{after_role}' }}}}"
        f"{{{{ m.content | trim }}}}{{{{ '{end}' }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ '{before_role}{reply_role}{after_role}' }}}}{{% endif %}}"
    )


INST = (
    "{{ '<s>' }}{% for m in messages %}{% if m.role == 'user' %}{{ '[INST] ' + m.content + ' [/INST]' }}"
    "{% elif m.role == 'system' %}{{ raise_exception('No system turn.') }}"
    "{% else %}{{ m.content + '</s>' }}{% endif %}{% endfor %}"
)
# As Qwen3's: tools follow the system prompt, and turning thinking off writes an empty block.
WITH_TOOLS = (
    "{{ '<|im_start|>system\\n' + (messages[0].content if messages[0].role == 'system' else 'You help.') }}"
    "{% for tool in tools or [] %}{{ '\\n\\n' }}{{ tool | tojson }}{% endfor %}{{ '<|im_end|>\\n' }}"
    "{% for m in messages if m.role != 'system' %}{{ '<|im_start|>' + m.role + '\\n' + (m.content or '') }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)
# size, whether it is byte-level, named tokens, other special tokens, chat template
TOKENIZERS = {
    "llama": (
        *(400, True, {"bos_token": "<|begin|>", "eos_token": "<|eot|>"}, ["<|head|>", "<|/head|>", "<|reserved_0|>"]),
        chat_format("<|begin|>", "<|head|>", "<|/head|>\\n\\n", "<|eot|>"),
    ),
    "qwen": (
        *(440, True, {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}, ["<|im_start|>"]),
        chat_format("", "<|im_start|>", "\\n", "<|im_end|>\\n"),
    ),
    "gemma": (
        *(300, False, {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>", "unk_token": "<unk>"}),
        *(["<turn>", "</turn>"], chat_format("<bos>", "<turn>", "\\n", "</turn>\\n", "model")),
    ),
    "mistral": (320, False, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}, [], INST),
    "gpt2": (360, True, {"eos_token": "<|endoftext|>"}, [], None),
    "tools": (440, True, {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}, ["<|im_start|>"], WITH_TOOLS),
    "phi": (
        *(320, False, {"bos_token": "<s>", "eos_token": "<|endoftext|>", "unk_token": "<unk>"}),
        [AddedToken(f"<|{name}|>", rstrip=True, special=True) for name in ("system", "user", "assistant", "end")],
        chat_format("", "<|", "|>\\n", "<|end|>\\n"),
    ),
}
# tokenizer, width, spare rows in the embedding table, other settings
FAMILIES = {
    "llama": ("llama", 32, 0, {}),
    "qwen2": ("qwen", 48, 8, {}),
    "qwen3": ("qwen", 24, 8, {}),
    "gemma": ("gemma", 40, 0, {}),
    "gpt2": ("gpt2", 16, 0, {}),
    "mistral": ("mistral", 32, 0, {"sliding_window": 9}),
    "gemma3_text": ("gemma", 32, 0, {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}),
    "gemma2": ("gemma", 32, 0, {"sliding_window": 9}),
}
# Those that the tests of the standalone export need besides.
MORE_FAMILIES = {
    "granite": ("tools", 32, 0, {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "logits_scaling": 2.0}),
    "smollm3": ("tools", 32, 0, {"no_rope_layers": [1, 0]}),
    "phi3": ("phi", 32, 0, {}),
}
CONTEXT = 384
# What a bare model of `stock_model` needs besides the common shape. These have no tokenizer.
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
PER_LAYER_INPUTS = WINDOWS | {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "embedding_multiplier": 5.66},
    "gemma2": WINDOWS,
    "gemma3_text": WINDOWS,
    "gemma3n_text": PER_LAYER_INPUTS | {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]},
    "gemma4_text": PER_LAYER_INPUTS | {"global_head_dim": 8},
    "gpt_oss": WINDOWS | EXPERTS,
    "granite": {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "logits_scaling": 2.0},
    "granitemoehybrid": MAMBA | EXPERTS | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mistral": {"sliding_window": 5},
    "mixtral": EXPERTS | {"sliding_window": 5},
    "phi3": {"sliding_window": 5},
    "qwen2": WINDOWS | {"use_sliding_window": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "smollm3": {"no_rope_layers": [1, 0]},
}


def make_tokenizer(name):
    size, byte_level, named, others, template = TOKENIZERS[name]
    tokenizer = Tokenizer(models.BPE(unk_token=named.get("unk_token")))
    if byte_level:
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(32, 127)), "\n", "\u2060"]
    specials = [*named.values(), *others]
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([row["question"] for row in demo_rows("train")], trainer)
    if bos := named.get("bos_token"):
        tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **named)


def make_model(family, folder, max_shard_size="1GB", **changes):
    name, width, spare, settings = (FAMILIES | MORE_FAMILIES)[family]
    tokenizer = make_tokenizer(name)
    shape = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": CONTEXT}
    if family != "gpt2":  # which keeps its dropout, so that the tests see it if it is ever on
        shape |= {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 64, "attention_dropout": 0.1}
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    # Large, untied weights, or every prompt would give the same repeated token.
    others = {"vocab_size": len(tokenizer) + spare, "initializer_range": 0.3, "tie_word_embeddings": False}
    torch.manual_seed(width)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | ids | others | settings | changes))
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_encoder(model_type, folder):
    """With word pieces in lower case, between two special tokens, as BERT has them."""
    named = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    letters = [*map(chr, range(33, 127))]
    words = sorted({word for row in ticket_rows("train") for word in re.findall("[a-z]{2,}", row["question"].lower())})
    pieces = [*named.values(), *letters, *(f"##{letter}" for letter in letters), *words]
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(folder)
    shape = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 32}
    shape |= {"vocab_size": len(pieces), "max_position_embeddings": 96, "pad_token_id": 0, "initializer_range": 0.1}
    shape |= dict.fromkeys(("bos_token_id", "cls_token_id"), 2) | dict.fromkeys(("eos_token_id", "sep_token_id"), 3)
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model(model_type, **shape)).save_pretrained(folder)
    return str(folder)


def stock_model(model_type, **changes):
    """A frozen model of any architecture, in memory, with 96 tokens and no end token."""
    settings = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings |= {"head_dim": 8, "intermediate_size": 64, "vocab_size": 96, "max_position_embeddings": CONTEXT}
    common = {"initializer_range": 0.3, "tie_word_embeddings": False}
    common |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    if model_type == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        text, vision = settings | common | WINDOWS | changes, vision | {"image_size": 8, "patch_size": 4}
        config = AutoConfig.for_model(
            model_type, text_config=text, vision_config=vision, mm_tokens_per_image=4, **common
        )
    else:
        config = AutoConfig.for_model(model_type, **settings | common | ARCHITECTURES.get(model_type, {}) | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1:  # biases and gates start at zero, which would hide their effects
            weight.add_(0.3 * torch.randn_like(weight))
    return model
