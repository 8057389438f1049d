"""What depends on the inner workings of transformers, torch, accelerate and bitsandbytes.

Each function says why no public interface does its job, and tests/test_upstream.py fails when its assumption does.
"""

import copy
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import Cache, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import cached_file

# The Auto classes, pipelines and lm-eval pass these to every `from_pretrained`. Ours ignores them.
AUTO_CLASS_ARGUMENTS = (
    *("_from_auto", "_from_pipeline", "_commit_hash", "adapter_kwargs", "code_revision", "name_or_path"),
    *("trust_remote_code", "gguf_file", "low_cpu_mem_usage", "use_safetensors", "weights_only", "tqdm_class"),
)
_CALLS = ("forward", "_compiled_call_impl")
_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_FBGEMM_OUTPUTS = 6 * 2**20  # in one call. With more, as a head has for 128 rows, it is four times slower
# Operators that only launch kernels, besides those that torch tags as views or as pointwise. Any other may read from
# the device inside, where no guard can see it, as 8-bit products and those of experts do.
_RECORDABLE = {
    *("mm", "addmm", "bmm", "embedding", "index_put_", "index_select", "_flash_attention_forward"),
    *("mean", "sum", "native_layer_norm", "_fused_rms_norm", "cat", "stack", "roll", "repeat", "_unsafe_view"),
    *("_to_copy", "copy_", "fill_", "arange", "empty", "zeros", "new_zeros", "ones", "full", "scalar_tensor", "gelu"),
    *("gemm_4bit", "gemv_4bit", "dequantize_4bit", "dequantize_blockwise"),  # of bitsandbytes
}

Change = Callable[[PreTrainedModel], None]
Int8Product = Callable[[Tensor, float], Tensor]

# For each model, its `structure` when it was last looked at, and what has been derived from it since that changed.
_derived: WeakKeyDictionary[PreTrainedModel, tuple[list[Any], dict[Any, Any]]] = WeakKeyDictionary()


def input_device(model: PreTrainedModel) -> torch.device:
    """Return the device for the model's ids. An offloaded embedding table is on "meta", and takes ids from the CPU."""
    device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, which by itself would wait until CUDA has done all earlier work."""
    return tensor.to(device, non_blocking=device.type == "cuda" and tensor.is_cpu)


def keep_on_host(tensor: Tensor, copy: Tensor) -> None:
    """Let `on_host` give `copy` for as long as the tensor is unchanged, which only its private version tells."""
    tensor.softcot_host_copy = copy, tensor._version  # type: ignore[attr-defined]


def on_host(tensor: Tensor) -> Tensor:
    """`tensor.cpu()`, without waiting for the device if a copy was kept."""
    copy, version = getattr(tensor, "softcot_host_copy", (None, None))
    return copy if copy is not None and version == tensor._version else tensor.cpu()


def cause_of(error: BaseException) -> str:
    """Another library's message, to quote within one of ours."""
    return f"{' '.join(str(error).split()).rstrip('.'):.200}"


def embed_tokens(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """Return the `inputs_embeds` that the model reads exactly as it reads `ids`. The table alone may lack a scale."""
    embeds, scale = model.get_input_embeddings()(to_device(ids, input_device(model))), embedding_scale(model)
    return embeds if scale == 1 else embeds * scale


def embedding_scale(model: PreTrainedModel) -> float:
    """Return the factor that the model applies to the embeddings of ids, but not to `inputs_embeds`.

    Other models scale inside the table (Gemma), or scale `inputs_embeds` too (Granite).
    """
    return model.config.embedding_multiplier if model.config.model_type == "falcon_h1" else 1


def reads_padding(model: PreTrainedModel) -> bool:
    """Whether the model ignores the attention mask, as some recurrent ones do. RWKV takes one, but does not use it."""
    return model.config.model_type == "rwkv" or "attention_mask" not in inspect.signature(model.forward).parameters


def with_cache(model: PreTrainedModel, cache: Cache) -> dict[str, Any]:
    """Return the arguments that make `model` continue from `cache`, which transformers 5.17 calls `past_key_values`."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}


def module_copy(model: PreTrainedModel, *changes: Change) -> PreTrainedModel:
    """Return a copy of the model's modules on the same weights, which `changes` have adapted in place.

    The copy is built once, and again only if the model's modules, hooks or config have changed. It lives as long as
    the model does. Nothing in it changes while it runs, so threads can share it.
    """
    if changes not in (known := derived_from(model)):
        copied = copy_modules(model)
        for change in changes:
            change(copied)
        known[changes] = copied
    return known[changes]


def derived_from(model: PreTrainedModel) -> dict[Any, Any]:
    """Return a cache that is emptied whenever the model's modules, hooks or config change."""
    present = structure(model)
    if model not in _derived or _derived[model][0] != present:
        _derived[model] = present, {}
    return _derived[model][1]


def copy_modules(model: PreTrainedModel) -> PreTrainedModel:
    """Build new modules and configs, in eval mode, on the model's own weights. They hold no reference to `model`.

    `copy.deepcopy` can share the tensors, but not the dictionaries that hold them. Sharing those is what makes the
    copy follow `.to()` and accelerate's offloading, which both put new tensors there.
    """
    modules = {module: object.__new__(type(module)) for module in model.modules()}
    configs: dict[int, Any] = {}  # a config that several modules share is copied once
    for module, new in modules.items():
        state = vars(new)
        for name, value in dict(vars(module)).items():
            if isinstance(value, PreTrainedConfig):
                state[name] = copy.deepcopy(value, configs)
            elif isinstance(value, MethodType) and value.__self__ is module:
                state[name] = MethodType(value.__func__, new)
            elif isinstance(value, partial) and value.args and value.args[0] is module:  # as accelerate's hooks are
                state[name] = partial(value.func, new, *value.args[1:], **value.keywords)
            elif not (callable(value) and (module is model or name in _CALLS)):  # those would run the original
                state[name] = value
        state["_modules"] = {name: modules.get(child) for name, child in module._modules.items()}
        state |= {name: state[name].copy() for name in _FORWARD_HOOKS}  # transformers adds some as it runs
        state["training"] = False
    keep_4bit_trainable(modules[model])
    return modules[model]


def keep_4bit_trainable(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights, in eval mode, for a CPU kernel that passes no gradient."""
    for layer in model.modules():
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            vars(layer)["support_avx512bf16_for_cpu"] = False


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`. accelerate's hooks replace that."""
    return "forward" in vars(module) or any(vars(module)[name] for name in _FORWARD_HOOKS)


def structure(model: PreTrainedModel) -> list[Any]:
    """Return a value that changes whenever a copy made by `copy_modules` would no longer act like the model."""
    found: list[Any] = []
    for module in model.modules():
        state = vars(module) | {"training": None}
        found += id(module), *map(id, state.values()), *state["_forward_hooks"], *state["_forward_pre_hooks"]
        if isinstance(module, PreTrainedModel):
            found.append(dict(vars(module.config)))
    return found


def weights_state(model: PreTrainedModel, with_values: bool = False, tensors: Sequence[Tensor] = ()) -> list[Any]:
    """Return a value that changes when a weight is moved or replaced, or with autocast or an adapter's settings.

    `with_values`, it also changes when a weight is changed in place. But a change through `.data` leaves no trace.
    If `tensors` are given, the model's other weights do not count.
    """
    device = input_device(model).type
    found: list[Any] = [ref(model), torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)]
    for tensor in tensors or (*model.parameters(), *model.buffers()):
        found += tensor.data_ptr(), tensor.dtype, with_values and not tensor.is_inference() and tensor._version
    adapters = (layer for layer in model.modules() if "merged_adapters" in vars(layer))  # peft changes these in place
    return found + [repr((layer.merged_adapters, vars(layer).get("scaling"))) for layer in adapters]


def set_attention(model: PreTrainedModel, name: str) -> None:
    """Make the model use a registered attention function.

    `set_attn_implementation` reads the model's source file to decide whether it may, and only logs when it declines.
    """
    model.config._attn_implementation = name  # which also sets it on the configs inside this one


def checkpoint_function(layer: nn.Module) -> Callable[..., Any] | None:
    """Return the layer's checkpointing function, if the user enabled it. The layer calls it only in training mode."""
    if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
        return layer._gradient_checkpointing_func
    return None


def logits_at(positions: Sequence[int]) -> dict[str, Any]:
    """Return the argument that makes a model compute logits at these positions only.

    It is documented as a tensor. But accelerate would move a tensor to the first device, and the hidden states that it
    indexes are on the last. A list indexes as well, and has no device.
    """
    return {"logits_to_keep": list(positions)}


# The operator behind `varlen_attn`, which takes no `seqused_k` before torch 2.13, and may choose cuDNN after.
flash_attention = torch.ops.aten._flash_attention_forward
# The kernel of `scaled_dot_product_attention` on a CPU. It also gives the log-sum-exp of each query's scores.
cpu_attention = torch._scaled_dot_product_flash_attention_for_cpu


class only_recordable_operators(TorchDispatchMode):
    """Raise at an operator of this thread that a CUDA graph is not known to hold.

    The public `set_sync_debug_mode` would stop the other threads too.
    """

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:
            output = operator.decompose(*args, **kwargs or {})  # in inference mode, composite operators arrive whole
        if output is not NotImplemented:
            return output
        name, tags = operator.overloadpacket.__name__, operator.tags
        is_pointwise = torch.Tag.pointwise in tags and torch.Tag.data_dependent_output not in tags
        is_view = operator.is_view and name != "lift_fresh"  # which follows `torch.tensor`'s unseen copy from the host
        if not (is_pointwise or is_view or name in _RECORDABLE):
            raise RuntimeError(f"{operator} may wait for the device")
        output = operator(*args, **kwargs or {})
        tensors = [part for part in tree_leaves((args, output)) if isinstance(part, Tensor)]
        moves = name in ("_to_copy", "copy_", "index_put_") and len({tensor.device for tensor in tensors}) > 1
        if moves or (name == "index_put_" and any(tensor.dtype is torch.bool for tensor in tensors)):
            raise RuntimeError(f"{operator} waits for the device")
        return output


@contextmanager
def own_cublas_workspace() -> Iterator[None]:
    """Make a graph that is recorded here take cuBLAS's workspace from its own memory, as torch's compiler does.

    Otherwise all the graphs of a stream point to one workspace, which is freed with the first of them.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a linear layer through oneDNN, with no backward pass. The public `linear` always uses MKL for fp32."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def int8_product(weights: Tensor, scales: Tensor) -> Int8Product:
    """Return a function that rounds fp32 `inputs` to multiples of `step`, then gives `inputs @ (scales * weights).T`.

    `weights` are int8, with a scale for each row. No input may be more than 127 steps from 0. torch has no public int8
    product that is fast on a CPU. On a few rows FBGEMM's is twice as fast as oneDNN's, but it takes its weights as a
    quantized tensor, which torch has announced that it will remove.
    """
    has_fbgemm = hasattr(torch, "qint8") and torch.backends.quantized.engine in ("x86", "fbgemm")
    return (_fbgemm_product if has_fbgemm else _onednn_product)(weights, scales)


def _fbgemm_product(weights: Tensor, scales: Tensor) -> Int8Product:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*quantized tensor creation functions")
        zeros = torch.zeros(len(weights), dtype=torch.long)
        packed = torch.ops.quantized.linear_prepack(
            torch._make_per_channel_quantized_tensor(weights, scales.double(), zeros, 0)
        )
    multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32
    most = max(_FBGEMM_OUTPUTS // len(weights), 32)  # rows

    def product(inputs: Tensor, step: float) -> Tensor:
        if inputs.numel() <= most * inputs.shape[-1]:
            return multiply(inputs, step, 128, packed)
        parts = [multiply(rows, step, 128, packed) for rows in inputs.flatten(0, -2).split(most)]
        return torch.cat(parts).unflatten(0, inputs.shape[:-1])

    return product


def _onednn_product(weights: Tensor, scales: Tensor) -> Int8Product:
    """The inputs go in unsigned: with signed ones it falls to a kernel that is hundreds of times slower."""
    packed, zeros = torch.ops.onednn.qlinear_prepack(weights, None), torch.zeros(len(weights), dtype=torch.long)
    multiply = torch.ops.onednn.qlinear_pointwise
    options: tuple[Any, ...] = (None, 1.0, 0, torch.float32, "none", [], "")  # no bias, fp32 out, nothing after
    return lambda inputs, step: multiply(
        (inputs / step + 128.5).to(torch.uint8), step, 128, packed, scales, zeros, *options
    )


def generating_view(model: PreTrainedModel, generation_config: GenerationConfig) -> PreTrainedModel:
    """Return the same model with another generation config, and a `generate` that takes both ids and embeddings.

    `generate` refuses embeddings unless `prepare_inputs_for_generation` names them in its signature, which that of
    Gemma 3 or Falcon-H1 does not. For those, the step's inputs are prepared from ids, and then the embeddings go in.
    """
    view = copy.copy(model)
    view.generation_config = generation_config
    from_ids = model.prepare_inputs_for_generation

    def prepare(input_ids: Tensor, inputs_embeds: Tensor, **kwargs: Any) -> dict[str, Any]:
        inputs = from_ids(input_ids, **kwargs)
        cached, prompt = input_ids.shape[1] - inputs["input_ids"].shape[1], inputs_embeds.shape[1]
        if cached < prompt:
            embeds = torch.cat([inputs_embeds[:, cached:], embed_tokens(model, input_ids[:, prompt:])], 1)
            inputs |= {"input_ids": None, "inputs_embeds": embeds}
        return inputs

    if "inputs_embeds" not in inspect.signature(from_ids).parameters:
        view.prepare_inputs_for_generation = prepare
    return view


def use_one_gpu(args: Any) -> None:
    """Keep a `Trainer` from using `DataParallel`. It has no setting for that, and does the same for a split model."""
    args._n_gpu = min(args.n_gpu, 1)


def stay_on_cpu(args: Any) -> None:
    """Make a Trainer's arguments as if they had been given `use_cpu`. They choose their device once, and keep it."""
    if args.device.type != "cpu":
        args.use_cpu, args.dataloader_pin_memory = True, False
        del args._setup_devices


def declare_causal_lm(key: str, model_class: type) -> None:
    """The Trainer shifts labels for label smoothing, and pipelines accept a model, only if this table names its class.

    `AutoModelForCausalLM.register` does not add to it.
    """
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[key] = model_class.__name__
    # `transformers serve` skips the Auto classes, and looks for a model's class in the `transformers` that its loader
    # imported. That is not the one in sys.modules, which transformers replaces as it loads.
    if loader := sys.modules.get("transformers.cli.serving.model_manager"):
        setattr(vars(loader).get("transformers", loader), model_class.__name__, model_class)


def chosen_attention(config: PreTrainedConfig) -> str | None:
    """The Auto classes move `attn_implementation` from their arguments to this private field of the config."""
    return config._attn_implementation


def optional_file(repo: str | os.PathLike[str], name: str, **hub_options: Any) -> str | None:
    """Return the path of a file in a folder or repo, or None. Only a private flag tells that from a failed download."""
    return cached_file(repo, name, _raise_exceptions_for_missing_entries=False, **hub_options)
