"""Muon in PaddleFormers' trainer, against float64 on the published matrices."""

import functools

import numpy as np
import paddle
import pytest

import paddle_moe as pm
from paddle_moe._paddle.optimizers import innermost
from paddle_moe.layout.spec import spec_of
from paddle_moe.paddleformers import muon_options
from support import muon, ranks
from support.fleet_models import own_part, start_of
from support.runs import Run, assert_follows
from support.tensors import tensor, values
from support.trainers import Tokens, arguments, mixed, tiny_moe, weights_of, with_paddleformers

pytestmark = with_paddleformers
alone, four = pytest.mark.fake_gpu, pytest.mark.ranks(4, "trainer")
STEPS, BATCH, LIMIT, RATE, EPSILON, HEAD = 3, 4, 0.5, 0.05, 0.1, 4
OPTIONS = {"max_steps": STEPS, "max_grad_norm": LIMIT, "adam_epsilon": EPSILON, "adam_beta2": 0.95}
OPTIONS |= {"learning_rate": RATE, "lr_scheduler_type": "constant", "weight_decay": 0.0}
TP, PP = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
SPLIT = {"sharding": "stage1", "sharding_parallel_size": 2, "split_param": True}
HALF = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True}
IDS = np.random.default_rng(0).integers(1, 32, size=(BATCH, 9))
DATA = [{"input_ids": each[:-1], "labels": each[1:]} for each in IDS]


def model_of(family, settings=None):
    from paddleformers import transformers

    if family == "GptOss":
        return tiny_moe()
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "head_dim": HEAD}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    options = {"tie_word_embeddings": False, "fuse_rms_norm": False, "use_cache": False}
    config = getattr(transformers, f"{family}Config")(**sizes, **options)
    config._attn_implementation = "eager"
    for name in (*TP, *PP, "tensor_parallel_rank") if settings else ():
        setattr(config, name, getattr(settings, name))
    is_cut = settings and settings.pipeline_model_parallel_size > 1
    return getattr(transformers, f"{family}ForCausalLM{'Pipe' if is_cut else ''}")(config)


def columns_of(name, shape, mode, splits_ffn):
    layer, width = name.removesuffix(".weight").rpartition(".")[2], shape[-1]
    if not layer.endswith("_proj"):
        return None
    if layer in ("q_proj", "k_proj", "v_proj", "qkv_proj") and mode == "split_head":
        return muon.equal_parts(width, width // HEAD)
    if layer == "qkv_proj" and mode == "split_qkv":
        return [np.flatnonzero(np.repeat(list("qqkvqqkv"), HEAD) == each) for each in "qkv"]
    if layer == "up_gate_proj" and splits_ffn:
        return muon.equal_parts(width, 2)
    is_interleaved = layer == "gate_up_proj" and splits_ffn
    return [slice(0, None, 2), slice(1, None, 2)] if is_interleaved else muon.WHOLE


@functools.cache
def one_process(family, mode="split_head", splits_ffn=True, momentum=0.95):
    ranks.forget_fleet()
    model, norms = model_of(family), []
    own = model.state_dict()
    start = {n: start_of(n, each.shape) / (1 if "norm" in n else 2) for n, each in own.items()}
    columns = functools.partial(columns_of, mode=mode, splits_ffn=splits_ffn)
    weights, rule = dict(start), muon.Muon(columns, RATE, 0, EPSILON, LIMIT, momentum)
    for _ in range(STEPS):
        for name, each in own.items():
            each.set_value(tensor(weights[name]))
        model(input_ids=tensor(IDS[:, :-1], "int64"), labels=tensor(IDS[:, 1:], "int64"))[
            0
        ].backward()
        norms.append(rule.step(weights, {name: values(each.grad) for name, each in own.items()}))
        model.clear_gradients()
    return norms, weights, start


def share_of(name, whole, weight):
    """Under tp, a rank has its half of the gate and its half of the up."""
    if "up_gate" not in name:
        return own_part(whole, weight)
    return np.concatenate([own_part(e, weight[:, ::2]) for e in np.split(whole, 2, 1)], 1)


def assert_trains_as(expected, family, settings, dtype="float32", **attributes):
    from paddleformers.trainer import TrainerCallback

    class NoteNorm(TrainerCallback):
        def on_step_end(self, *_, **__):
            norms.append(trainer.global_norm_clip.last_norm)

    model, norms = model_of(family, settings), []
    own = model.state_dict()
    end, start = ({n: share_of(n, each[n], w) for n, w in own.items()} for each in expected[1:])
    for name, weight in own.items():
        weight.set_value(tensor(start[name]))
    mask = {"attention_mask": np.tri(8, dtype="int64")[None]}  # which a pipeline does not make
    data = [each | (mask if settings.pipeline_model_parallel_size > 1 else {}) for each in DATA]
    trainer = mixed(**attributes)(model, args=settings, train_dataset=data, callbacks=[NoteNorm()])
    trainer.train()
    assert isinstance(innermost(trainer.optimizer), pm.optimizer.Muon)
    run = Run(norms, {name: values(each) for name, each in own.items()})
    if dtype != "float32":
        return assert_follows(run, Run(expected[0], end), start, dtype)
    assert norms == pytest.approx(expected[0], rel=1e-4)
    return muon.assert_moved_alike(run.weights, end, start, 1e-3)


@alone
@pytest.mark.parametrize(
    ("family", "mode", "splits_ffn"),
    [
        ("Llama", "split_head", True),
        ("GptOss", "split_qkv", True),
        ("Ernie4_5", "split_head", True),
        ("Ernie4_5", "split_qkv", True),
        ("Ernie4_5", "fused_qkv", False),
    ],
)
def test_the_trainers_arguments(tmp_path, family, mode, splits_ffn):
    """The default patterns leave the gate_proj of Llama to Muon."""
    own = {"muon_qkv_update_mode": mode, "muon_ffn_split": splits_ffn, "muon_momentum": 0.8}
    expected = one_process(family, mode, splits_ffn, 0.8)
    settings = arguments(tmp_path, per_device_train_batch_size=BATCH, **OPTIONS, **own)
    assert_trains_as(expected, family, settings, use_muon=True)


@four
@pytest.mark.parametrize(
    ("family", "mode", "layout"),
    [("Ernie4_5", "split_qkv", TP | SPLIT), ("Llama", "split_head", PP | SPLIT)],
    ids=["tp", "pp"],
)
def test_on_layouts(shared_path, family, mode, layout):
    expected = one_process(family, mode)
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH // 2}
    options |= HALF
    settings = arguments(shared_path, muon_qkv_update_mode=mode, **OPTIONS | layout | options)
    assert_trains_as(expected, family, settings, "bfloat16", use_muon=True)


@four
def test_optim_muon_where_the_trainer_gets_as_far_as_its_optimizer(shared_path):
    """Its arguments fail while they set fleet up, so that must have been done before."""
    from paddleformers.trainer import TrainingArguments

    expected, options = one_process("Llama"), {"optim": "muon", "tensor_model_parallel_size": 2}
    with pytest.raises(TypeError, match="use_muon_sharding is not a attribute"):
        arguments(shared_path, **options)
    ranks.init_fleet(mp_degree=2, dp_degree=2)
    options |= HALF | {"device": "cpu", "sharding": "", "report_to": []}
    options |= {"per_device_train_batch_size": 2, "save_strategy": "no", "disable_tqdm": True}
    settings = TrainingArguments(str(shared_path), **OPTIONS | options)
    assert_trains_as(expected, "Llama", settings, "bfloat16")
    assert settings.optim.value == "muon"


@pytest.mark.parametrize("is_compact", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        pytest.param("sharding_io", marks=alone),
        pytest.param("unified_checkpoint", marks=alone),
        pytest.param("flex_checkpoint", marks=four),
    ],
)
def test_the_trainers_checkpoints_resume(shared_path, form, is_compact):
    def train(folder, resume=None):
        options = {"bf16": True, "fp16_opt_level": "O2", "save_steps": 2, "save_strategy": "steps"}
        options |= {f"{way}_checkpoint_format": form for way in ("save", "load")}
        options |= {"save_to_hf": False, "convert_from_hf": False, "max_steps": 4}
        options |= TP | SPLIT | {"amp_master_grad": True} if "flex" in form else {}
        with paddle.utils.unique_name.guard():
            settings = arguments(shared_path / folder, **OPTIONS | options)
            model = model_of("Llama", settings)
            for name, each in model.state_dict().items():
                label = f"{name} {settings.tensor_parallel_rank * each.is_distributed}"
                each.set_value(tensor(start_of(label, each.shape)))
            model.to(dtype="bfloat16")
            kind = mixed(use_muon=True, compact_state=is_compact)
            kind(model, args=settings, train_dataset=Tokens()).train(resume and str(resume))
        return weights_of(model).tolist()

    assert train("a") == train("b", shared_path / "a/checkpoint-2")


@alone
def test_what_it_cannot_do_is_refused(tmp_path):
    def train(model, **options):
        mixed(use_muon=True)(model, args=arguments(tmp_path, **options), train_dataset=DATA).train()

    with pytest.raises(TypeError, match="Only a paddle.optimizer.AdamW .* can become Muon"):
        train(tiny_moe(), optim="adamw_mini")
    with pytest.raises(ValueError, match="neither with tensorwise_offload_optimizer"):
        train(tiny_moe(), enable_auto_parallel=False, tensorwise_offload_optimizer=True)
    with pytest.raises(ValueError, match="which matrices or heads 'qkv.weight'.*declare_parts"):
        train(paddle.nn.LayerDict({"qkv": paddle.nn.Linear(4, 12)}))


@alone
def test_the_fused_weights_of_models_inside_paddlefleet_are_known(monkeypatch, tmp_path):
    def parts(model):
        muon_options(model, arguments(tmp_path))
        return [spec_of(each).parts for each in model.parameters()]

    expected, model = parts(model_of("GptOss")), model_of("GptOss")
    for kind in {base for layer in model.sublayers() for base in type(layer).__mro__[:-2]}:
        moved = kind.__module__.replace("paddleformers.", "paddlefleet.")
        monkeypatch.setattr(kind, "__module__", moved)
    assert any(expected) and parts(model) == expected
