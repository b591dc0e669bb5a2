"""Builds the model that the options of train.py describe: new or pretrained, and upcycled."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import paddle
from huggingface_hub import snapshot_download

import paddle_moe as pm
from paddle_moe.models import CausalLM, CausalLMConfig, GPT2Config, GPT2LMHeadModel

SMALL = GPT2Config(
    vocab_size=256,
    n_positions=128,
    n_embd=64,
    n_layer=2,
    n_head=4,
    resid_pdrop=0.0,
    embd_pdrop=0.0,
    attn_pdrop=0.0,
)


def build_model(
    options: Namespace, layout: pm.Layout, pretrained: Path | None
) -> CausalLM | GPT2LMHeadModel:
    """Returns this rank's shard of the model. `pretrained` is from `pretrained_folder`."""
    config = options.config if pretrained is None else pretrained / "config.json"
    paddle.seed(options.seed)
    model = (_gpt2 if config is None or _is_gpt2(config) else _decoder)(options, layout)
    model.recompute = options.recompute
    return model


def pretrained_folder(options: Namespace) -> Path:
    """The folder with the pretrained model's config and tokenizer."""
    if (folder := Path(options.pretrained).expanduser()).is_dir():
        return folder
    names = ["config.json", "tokenizer.json"]
    try:
        found = snapshot_download(
            options.pretrained, revision=options.revision, allow_patterns=names
        )
    except Exception as error:  # the hub's errors share no base class across its versions
        raise OSError(
            f"'{folder}' is not a folder, and the hub did not give it: {error}"
        ) from error
    return Path(found)


def _is_gpt2(config: Path) -> bool:
    try:
        return json.loads(config.read_bytes()).get("model_type", "gpt2") == "gpt2"
    except (ValueError, AttributeError):  # which the model's own reader will name
        return False


def require_kernels(dtype: str) -> None:
    try:
        paddle.matmul(*[paddle.ones([1, 1], dtype)] * 2)
    except RuntimeError:
        raise ValueError(
            f"Paddle cannot multiply {dtype} matrices on {paddle.get_device()}. Use a GPU, or "
            "leave out --dtype."
        ) from None


def _gpt2(options: Namespace, layout: pm.Layout) -> GPT2LMHeadModel:
    if options.export and options.experts != 0:
        raise ValueError("transformers has no GPT-2 with experts. Add --experts 0 to --export.")
    if options.pretrained:
        model = GPT2LMHeadModel.from_pretrained(options.pretrained, revision=options.revision)
    else:
        model = GPT2LMHeadModel(
            GPT2Config.from_json_file(options.config) if options.config else SMALL
        )
    return pm.shard_model(_upcycled(model, options).to(dtype=options.dtype), layout)


def _decoder(options: Namespace, layout: pm.Layout) -> CausalLM:
    z_loss = options.z_loss > 0
    if options.pretrained:
        model = CausalLM.from_pretrained(
            options.pretrained,
            layout=layout,
            dtype=options.dtype,
            revision=options.revision,
            progress=not options.quiet,
            z_loss=z_loss,
        )
    else:
        config = CausalLMConfig.from_json_file(options.config)
        model = CausalLM(config, layout=layout, dtype=options.dtype, z_loss=z_loss)
    if not (own := model.config.num_experts):
        return _upcycled(model, options)
    top_k = model.config.num_experts_per_tok
    if options.experts not in (None, own) or options.top_k not in (None, top_k):
        raise ValueError(
            f"The model has {own} experts already, and {top_k} for each token. "
            "Leave out --experts and --top-k."
        )
    return model


def _upcycled(model: Any, options: Namespace) -> Any:
    if count := 4 if options.experts is None else options.experts:
        top_k, z_loss = min(options.top_k or 2, count), options.z_loss > 0
        pm.upcycle(model, count, top_k, seed=options.seed, z_loss=z_loss)
    elif options.z_loss:
        raise ValueError("A dense model has no routers. Leave out --z-loss.")
    return model
