"""What is published is the policy, and a server that lacks it is found out."""

import json
import shutil
import sys
import types

import peft
import pytest
import safetensors.torch
import torch
from support.models import tiny_model, tiny_multimodal_model
from support.rollouts import assert_versions_true, numbered_prompts, shake, with_lora
from support.stub_policy import Communicator
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from stepfeed import ConfigError, EngineError, StepfeedWarning
from stepfeed.rollouts import Broadcast

KINDS = pytest.mark.parametrize("kind", ["vllm", "sglang"])
quietly = pytest.mark.filterwarnings("ignore::stepfeed.StepfeedWarning")

SIZES = {"vocab_size": 320, "intermediate_size": 24, "initializer_range": 0.05}
EXPERTS = {"moe_intermediate_size": 12}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
TEXT_FAMILIES = {
    "llama": {},
    "gpt2": {},
    "gemma2": {},
    "qwen3_moe": EXPERTS,
    "mixtral": {},
    "gpt_oss": {},
    "qwen3_next": EXPERTS | LINEAR | {"shared_expert_intermediate_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
MULTIMODAL_FAMILIES = {
    "qwen3_5": LINEAR,
    "qwen3_vl_moe": EXPERTS | ROPE,
    "gemma3": {},
    "llama4": {"intermediate_size_mlp": 24},
    "mistral3": {},
}
IDS = torch.arange(40, 60)[None]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Gives a family's folder, in the layout in which its makers publish it."""
    root = tmp_path_factory.mktemp("families")

    def folder_of(family):
        folder = root / family
        if not folder.exists():
            make = tiny_model if family in TEXT_FAMILIES else tiny_multimodal_model
            make(family, **SIZES | (TEXT_FAMILIES | MULTIMODAL_FAMILIES)[family]).save_pretrained(folder)
            tensors = tensors_in(folder)
            if family == "qwen3_vl_moe":
                tensors = {name: one.mT.contiguous() if ".experts." in name else one for name, one in tensors.items()}
            if family == "gpt2":
                tensors = {name.removeprefix("transformer."): one for name, one in tensors.items()}
            safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    return folder_of


def tensors_in(folder):
    return {
        name: one for file in folder.glob("*.safetensors") for name, one in safetensors.torch.load_file(file).items()
    }


def load(folder, family):
    """As the trainer does for text: with the text-only class if there is one."""
    has_text_class = family not in ("qwen3_vl_moe", "mistral3")
    return (AutoModelForCausalLM if has_text_class else AutoModelForImageTextToText).from_pretrained(folder)


@torch.no_grad()
def logits_of(model):
    return model.eval()(input_ids=IDS, use_cache=False).logits


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("way", ["full", "merged LoRA", "adapter"])
@pytest.mark.parametrize("family", TEXT_FAMILIES | MULTIMODAL_FAMILIES)
def test_what_is_published_reloads_to_the_policys_logits(arena, checkpoints, family, way):
    folder = checkpoints(family)
    policy, original = load(folder, family), tensors_in(folder)
    before = logits_of(policy)
    if way != "full":
        has_expert_lora = family in ("qwen3_moe", "mixtral", "qwen3_next")
        is_limited = family == "llama4" or (way == "adapter" and has_expert_lora)  # peft cannot wrap Llama 4's router
        policy = with_lora(policy, ["q_proj", "o_proj"] if is_limited else "all-linear")
    shake(policy, 0)
    expected = logits_of(policy)
    assert (expected - before).abs().max() > 0.01

    server = arena.server(model=folder)
    options = {"model": folder, "tokenizer": arena.model}
    with arena.rollouts(server, transport="lora" if way == "adapter" else "disk", **options) as rollouts:
        rollouts.publish(policy)
        assert rollouts.stats()["publish_gap"] < 1e-4
        [published] = (arena.folder / "run" / "weights").iterdir()
        if way == "adapter":
            layers = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in tensors_in(published)}
            assert {f"{layer}.weight" for layer in layers} <= original.keys()
            reloaded = server.served_model(published.name)
        else:
            assert all(original[name].shape == tensor.shape for name, tensor in tensors_in(published).items())
            reloaded = load(published, family)
        torch.testing.assert_close(logits_of(reloaded), expected, atol=1e-4, rtol=1e-4)

    if way == "merged LoRA":
        with arena.rollouts(
            run_dir=arena.folder / "embedded", ignore_eos=True, max_new_tokens=2, **options
        ) as embedded:
            embedded.publish(policy)
            [episode] = embedded.evaluate([{"input_ids": IDS[0].tolist(), "number": 0}])
        assert episode.logprobs[-2] == pytest.approx(expected[0, -1].log_softmax(0)[episode.tokens[0]].item(), abs=1e-4)


def test_a_checkpoint_with_stacked_experts_gets_them_stacked(arena, checkpoints):
    policy = tiny_model("qwen3_moe", **SIZES | EXPERTS)
    folder = shutil.copytree(checkpoints("qwen3_moe"), arena.folder / "stacked")
    safetensors.torch.save_file(policy.state_dict(), folder / "model.safetensors")
    shake(policy, 0)
    arena.rollouts(server := arena.server(model=folder), model=folder, tokenizer=arena.model).publish(policy)
    torch.testing.assert_close(server.received, policy.state_dict())


@KINDS
@pytest.mark.parametrize("transport", ["disk", "lora"])
def test_a_server_that_takes_the_label_and_keeps_its_weights_is_caught_at_once_however_small_the_step(
    arena, kind, transport
):
    policy = with_lora(arena.policy) if transport == "lora" else arena.policy
    honest, deaf = arena.server(kind), arena.server(kind)
    deaf.skips = lambda name: True
    shake(policy, 0, size=3e-5)
    arena.rollouts(honest, transport=transport, run_dir=arena.folder / "other").publish(policy)
    rollouts = arena.rollouts(deaf, transport=transport)
    with pytest.raises(
        EngineError, match=f"{deaf.url} does not have the weights of version 0.*exactly those of its old"
    ):
        rollouts.publish(policy)
    assert not deaf.paused and not deaf.requests


def test_a_noisy_server_passes_until_it_stops_loading(arena):
    server = arena.server()
    server.noise = 0.002
    rollouts = arena.rollouts(server)
    for step, size in enumerate([0, 0, 1e-5, 1e-4, 1e-3, 0.005, 0]):
        shake(arena.policy, step, size)
        rollouts.publish(arena.policy)
    server.skips = lambda name: True
    shake(arena.policy, 9, 0.003)
    with pytest.raises(EngineError, match="nearer to the old ones"):
        rollouts.publish(arena.policy)


def test_a_server_that_skips_only_the_experts_is_caught_and_the_limit_can_be_raised(arena, checkpoints):
    folder = checkpoints("qwen3_moe")
    policy, server = load(folder, "qwen3_moe"), arena.server("sglang", folder)
    server.skips, server.settings = (lambda name: "experts" in name), {"dtype": "float32"}
    shake(policy, 0)
    options = {"model": folder, "tokenizer": arena.model}
    with arena.rollouts(server, **options) as rollouts, pytest.raises(EngineError, match=r"0\.02 is the most"):
        rollouts.publish(policy)
    with arena.rollouts(server, max_logprob_gap=5, **options) as rollouts:
        rollouts.publish(policy)
    scored = server.scored
    arena.rollouts(server, prove_weights=False, **options).publish(policy)
    assert server.scored == scored


def test_a_server_that_joins_is_proved_before_it_gets_work(arena):
    first, deaf = arena.server(), arena.server()
    deaf.skips = lambda name: True
    rollouts = arena.rollouts(first)
    shake(arena.policy, 0, 1e-4)
    rollouts.publish(arena.policy), rollouts.add_server(deaf.url)
    with pytest.raises(EngineError, match=f"{deaf.url} does not have the weights"):
        next(rollouts)
    assert not deaf.requests


def test_a_server_that_cannot_score_is_warned_of(arena):
    server = arena.server()
    server.failing["/v1/completions"] = 400
    rollouts = arena.rollouts(server)
    rollouts.publish(arena.policy)
    with pytest.warns(StepfeedWarning, match="its weights are not proved"):
        next(rollouts)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, r"has no tensor 'model\.layers\.2\."),
        ({"num_hidden_layers": 1}, r"'model\.layers\.1\..*which the policy lacks"),
        ({"vocab_size": 330}, r"as \[320, \d+\], not as \[330,"),
    ],
)
def test_a_policy_that_does_not_fit_the_checkpoint_is_never_sent(arena, changes, message):
    config = type(arena.policy.config)(**arena.policy.config.to_dict() | changes)
    with pytest.raises(ConfigError, match=message):
        arena.rollouts(server := arena.server()).publish(AutoModelForCausalLM.from_config(config))
    assert "/pause" not in server.calls


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_named_tensors_reach_servers_and_the_embedded_engine(arena, checkpoints, family):
    folder = checkpoints(family)
    shake(policy := load(folder, family), 0)
    policy.save_pretrained(arena.folder / "trained")
    named, options = tensors_in(arena.folder / "trained"), {"model": folder, "tokenizer": arena.model}

    def logprobs(ids):
        return policy(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]

    server = arena.server(model=folder)
    with arena.rollouts(server, **options) as rollouts:
        rollouts.publish((pair for pair in named.items()), logprobs=logprobs)
        torch.testing.assert_close(server.received, named)
        with pytest.raises(EngineError, match="from the trainer's on average"):
            rollouts.publish(tensors_in(folder), logprobs=logprobs)
        with pytest.raises(ConfigError, match=r"model\.norm\.weight', which the policy lacks"):
            rollouts.publish({name: one for name, one in named.items() if name != "model.norm.weight"})
        with pytest.raises(ConfigError, match="twice"):
            rollouts.publish([*named.items(), *named.items()])
    deaf = arena.server(model=folder)
    deaf.skips = lambda name: True
    with arena.rollouts(deaf, **options) as rollouts, pytest.raises(EngineError, match="exactly those of its old"):
        rollouts.publish(named)

    rollouts = arena.rollouts(**options)
    rollouts.publish(iter(named.items()))
    [episode] = rollouts.evaluate(numbered_prompts(1))
    assert episode.logprobs[-1] == pytest.approx(logprobs(episode.input_ids)[-1].item(), abs=1e-4)
    with pytest.raises(ConfigError, match=r"has no 'model\.norm\.weight'"):
        rollouts.publish({name: one for name, one in named.items() if name != "model.norm.weight"})


@pytest.mark.parametrize(
    ("kind", "settings", "stored", "expected"),
    [
        ("vllm", {"model_config": {"dtype": "torch.bfloat16"}}, torch.float32, torch.bfloat16),
        ("sglang", {"dtype": "float32"}, torch.bfloat16, torch.float32),
        ("sglang", {"dtype": "auto"}, torch.bfloat16, torch.bfloat16),
    ],
)
def test_weights_go_in_the_servers_type(arena, kind, settings, stored, expected):
    folder = shutil.copytree(arena.model, arena.folder / "model")
    tensors = {name: one if name == "model.norm.weight" else one.to(stored) for name, one in tensors_in(folder).items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    server = arena.server(kind, folder)
    server.settings = settings
    arena.rollouts(server, model=folder).publish(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    kept = server.received.pop("model.norm.weight").dtype
    assert {one.dtype for one in server.received.values()} == {expected}
    assert kept == (expected if stored == torch.float32 else torch.float32)


@pytest.mark.parametrize(
    ("kind", "settings", "transport", "message"),
    [
        ("vllm", {"model_config": {"quantization": "fp8"}}, "disk", r"is quantized \('fp8'\)"),
        ("sglang", {"quantization": "fp8"}, "broadcast", "is quantized"),
        ("sglang", {"speculative_draft_model_path": "eagle", "model_path": "base"}, "disk", "into its drafter"),
    ],
)
def test_a_server_that_would_load_the_weights_wrongly_is_refused(arena, kind, settings, transport, message):
    server = arena.server(kind)
    server.settings = settings
    with pytest.raises(EngineError, match=message):
        arena.rollouts(server, transport=transport).publish(arena.policy)
    assert not any("pause" in call for call in server.calls)


def test_a_quantized_checkpoint_takes_only_adapters(arena):
    folder = shutil.copytree(arena.model, arena.folder / "model")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_text(json.dumps(config))
    server, options = arena.server(model=folder), {"model": folder, "prove_weights": False}
    with arena.rollouts(server, **options) as rollouts, pytest.raises(EngineError, match="as its checkpoint says"):
        rollouts.publish(arena.policy)
    arena.rollouts(server, transport="lora", **options).publish(with_lora(arena.policy))
    assert server.adapters


def test_a_broadcast_leaves_sglangs_drafter_alone(arena):
    arena.rollouts(server := arena.server("sglang"), transport="broadcast").publish(arena.policy)
    paths = "/begin_weight_update", "/update_weights_from_distributed"
    assert [server.bodies[path]["selector"] for path in paths] == ["target"] * 2


def test_adapters_that_servers_would_skip_are_refused(arena, checkpoints, vlm):
    folder = checkpoints("qwen3_moe")
    rollouts = arena.rollouts(arena.server(model=folder), model=folder, tokenizer=arena.model, transport="lora")
    with pytest.raises(ConfigError, match="LoRA of the experts or the router"):
        rollouts.publish(with_lora(load(folder, "qwen3_moe")))
    with pytest.raises(ConfigError, match="alpha_pattern"):
        rollouts.publish(with_lora(load(folder, "qwen3_moe"), ["q_proj"], alpha_pattern={"q_proj": 9}))
    prefixed = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ConfigError, match="adapter of another kind"):
        arena.rollouts().publish(peft.get_peft_model(arena.policy, prefixed))

    policy = with_lora(AutoModelForImageTextToText.from_pretrained(vlm))
    options = {"model": vlm, "processor": vlm, "transport": "lora"}
    for kind, remedy in (("sglang", "Leave the tower out"), ("vllm", "--enable-tower-connector-lora")):
        with arena.rollouts(server := arena.server(kind, vlm), **options) as rollouts:
            with pytest.raises(EngineError, match=remedy):
                rollouts.publish(policy)
    server.settings = {"lora_config": {"enable_tower_connector_lora": True}}
    arena.rollouts(server, **options).publish(policy)
    assert any("vision" in name for name in server.received)


def test_vllm_takes_a_broadcast_through_its_own_communicator_beside_sglang(arena, monkeypatch):
    servers = [arena.server(kind) for kind in ("vllm", "vllm", "sglang")]
    for server in servers[:2]:
        server.settings = {"weight_transfer_config": {"backend": "nccl"}}
    rollouts = arena.rollouts(*servers, transport=Broadcast(bucket_bytes=20_000, timeout=30))
    with pytest.raises(EngineError, match="needs vLLM in the trainer's environment"):
        rollouts.publish(arena.policy)
    module = types.SimpleNamespace(trainer_init=Communicator)
    monkeypatch.setitem(sys.modules, "vllm.distributed.weight_transfer.nccl_common", module)
    assert_versions_true(arena.run(rollouts, 2), 0)
    servers[1].failing["/update_weights"] = 400
    with pytest.raises(EngineError, match=r"broadcast failed.*it broke"):
        arena.publish(rollouts)
    servers[1].failing = {}
    shake(arena.policy, 0), arena.publish(rollouts), rollouts.close()
    for server in servers:
        torch.testing.assert_close(server.received, arena.policy.state_dict())
    assert [server.bodies["/init_weight_transfer_engine"]["init_info"]["rank_offset"] for server in servers[:2]] == [
        1,
        2,
    ]
    order = "update_weights finish_weight_update reset_prefix_cache update_weight_version resume shutdown_weight"
    assert order in " ".join(servers[0].calls).replace("/", "")


def test_a_vllm_on_the_trainers_gpus_gets_a_handle_for_each_of_them(arena, monkeypatch):
    """With stand-ins for CUDA: a handle is the tensor itself."""
    server = arena.server()
    server.settings, server.gpu = {"weight_transfer_config": {"backend": "ipc"}}, "GPU-1"
    rollouts = arena.rollouts(server, transport="broadcast", prove_weights=False)
    cuda = {"is_available": lambda: True, "synchronize": lambda gpu: None, "ipc_collect": lambda: None}
    cuda["get_device_properties"] = lambda gpu: types.SimpleNamespace(uuid=f"GPU-{gpu}")
    for name, stand_in in cuda.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr("stepfeed.rollouts.weights.vllm_channels._copy_to", lambda gpu, tensor: tensor.clone())
    monkeypatch.setattr(torch.multiprocessing.reductions, "reduce_tensor", lambda tensor: (None, (tensor,)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    shake(arena.policy, 0), rollouts.publish(arena.policy)
    torch.testing.assert_close(server.received, arena.policy.state_dict())
