"""A transformers model gets only the blocks that the same weights and settings have written."""

import pytest
import torch

from kvkeeper.client.planner import plan
from kvkeeper.v1.errors import Aborted
from tests.integrations.test_transformers import (
    ATTENTION,
    PREFIX,
    PROMPTS,
    Engine,
    generated,
    planned,
    tiny,
)
from tests.support.harness import new_request

transformers = pytest.importorskip("transformers")

from kvkeeper.integrations.transformers.digest import ModelState  # noqa: E402

load = transformers.AutoModelForCausalLM.from_pretrained
PROMPT = PROMPTS[0]


def llama():
    return tiny("llama", **ATTENTION)


def keys_of(model):
    return model.model.layers[0].self_attn.k_proj


def digest(model):
    return ModelState(model).digest()


def write_one_element(model):
    keys_of(model).weight[3, 5] += 1


CHANGES = {
    "one element": write_one_element,
    "through data": lambda model: keys_of(model).weight.data.neg_(),
    "a new module": lambda model: setattr(model, "lm_head", torch.nn.Linear(32, 256)),
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "an attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "an attribute of the trunk": lambda model: setattr(model.model, "embedding_multiplier", 2.0),
    "the config": lambda model: setattr(model.config, "rms_norm_eps", 0.1),
    "a hook": lambda model: keys_of(model).register_forward_hook(lambda _, __, keys: -keys),
    "the dtype": lambda model: model.bfloat16(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_under_a_live_model_fails_its_frame_and_drops_the_index(rig, change):
    model = llama()
    cache = rig(planned(model))
    engine = Engine(cache, model)
    engine.run([PREFIX[:9]])
    assert cache.scheduler.index()
    CHANGES[change](model)
    with pytest.raises(Aborted, match="model"), cache.step(new_request("a", 1, [90])) as frame:
        engine.forward(torch.tensor([1]), frame)
    assert not cache.scheduler.index()


def test_a_change_between_frames_starts_cold_and_an_equal_one_stays_warm(rig):
    model = llama()
    engine = Engine(rig(planned(model)), model)
    before, _ = engine.run([PROMPT])
    model.load_state_dict(llama().state_dict())
    assert engine.run([PROMPT]) == (before, len(PREFIX))
    keys_of(model).weight.data.neg_()
    engine.forward.bind()
    after = [generated(model, PROMPT)]
    assert engine.run([PROMPT]) == (after, 0)
    assert after != before


def test_the_next_worker_starts_warm_only_with_the_same_model(rig):
    same, other = llama(), llama()
    keys_of(other).weight.neg_()
    cache = rig(planned(same))
    for model, hit in (llama(), 0), (same, len(PREFIX)), (other, 0):
        assert Engine(cache, model).run([PROMPT]) == ([generated(model, PROMPT)], hit)
        cache.worker.close()
        cache.worker = cache.client.worker(cache.name)


def test_autocast_changes_no_block(rig):
    model = llama()
    plain, cast = rig(planned(model)), rig(planned(model))
    Engine(plain, model).run([PROMPT])
    with torch.autocast("cpu", dtype=torch.bfloat16):
        Engine(cast, model).run([PROMPT])
    assert torch.equal(plain.worker.kv["layers.0"], cast.worker.kv["layers.0"])


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_next"])
def test_a_digest_outlasts_saving_loading_and_use(tmp_path, kind):
    tiny(kind).save_pretrained(tmp_path / "first")
    model = load(tmp_path / "first")
    expected = digest(model)
    model.generate(torch.tensor([[1]]), max_new_tokens=2, output_hidden_states=True)
    model.train().save_pretrained(tmp_path / "second")
    assert digest(model) == digest(load(tmp_path / "second")) == expected


def test_a_digest_is_the_same_in_every_process():
    module = torch.nn.Module()
    module.weight = torch.arange(3 << 19, dtype=torch.int32)
    module.extras = {"function": digest, "names": set("abcdefgh"), "other": object()}
    assert digest(module)[:16] == "2adff65d0d7d2081"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_every_bit_and_its_place_count(dtype):
    module = torch.nn.Module()
    module.weight = torch.arange(1.0, 9.0).to(dtype)[1:]  # Neither aligned, nor whole words.
    data, digests = module.weight.view(torch.uint8), {digest(module)}
    for index in range(8 * len(data)):
        data[index // 8] ^= 1 << index % 8
        digests.add(digest(module))
        data[index // 8] ^= 1 << index % 8
    data.copy_(data.flip(0))
    assert len(digests | {digest(module)}) == 8 * len(data) + 2


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An offline Hub cache with two revisions of me/tiny. Gives each one's folder."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, model, folders = tmp_path / "models--me--tiny", tiny("qwen3_next").bfloat16(), {}
    (repository / "refs").mkdir(parents=True)
    for revision, commit in ("main", "a" * 40), ("tuned", "b" * 40):
        folders[revision] = repository / "snapshots" / commit
        model.model.layers[1].self_attn.k_proj.weight.neg_()
        model.save_pretrained(folders[revision])
        (repository / "refs" / revision).write_text(commit)
    return folders


def fingerprint(model, **options):
    if isinstance(model, torch.nn.Module):
        return planned(model, **options).model_fingerprint
    return plan(model, num_blocks=2, **options).config.model_fingerprint


def test_a_name_its_folder_and_the_loaded_model_have_one_fingerprint(hub):
    for revision, folder in hub.items():
        forms = "me/tiny", folder, load(folder), load("me/tiny", revision=revision)
        assert len({fingerprint(form, revision=revision) for form in forms}) == 1
    assert fingerprint("me/tiny") == fingerprint(load("me/tiny")) != fingerprint(hub["tuned"])
    assert fingerprint(load("me/tiny", revision="tuned")) != fingerprint("me/tiny")


def test_a_model_has_its_folders_fingerprint_until_either_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    llama().save_pretrained("model")
    model, first = load("model").requires_grad_(False), fingerprint(tmp_path / "model")
    assert fingerprint(model) == first
    keys_of(model).weight.neg_()
    assert fingerprint(model) != first
    model.save_pretrained("model")
    assert fingerprint(model) == fingerprint("model") != first


def test_a_loaded_model_gets_the_cache_dtype_of_its_modelopt_file(tmp_path):
    llama().save_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"kv_cache_quant_algo": "FP8"}')
    model = load(tmp_path)
    assert planned(model).groups[0].attention.dtype == "float8_e4m3fn"
    assert fingerprint(model) == fingerprint(tmp_path)


@pytest.mark.parametrize("name", ["model-2.safetensors", "config.json"])
def test_a_model_with_a_half_copied_checkpoint_goes_by_its_digest(tmp_path, name):
    llama().save_pretrained(tmp_path)
    model = load(tmp_path)
    (tmp_path / name).write_bytes(b"abc")
    damaged = fingerprint(model)
    model.name_or_path = ""
    assert damaged == fingerprint(model)
