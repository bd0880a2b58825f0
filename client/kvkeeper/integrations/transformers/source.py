"""Finds the checkpoint that a model was loaded from. transformers remembers only its name."""

import contextlib
import os
from pathlib import Path

import torch
from huggingface_hub import errors, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel

from kvkeeper.client.planner.source import MODELOPT_SECTION, Source, read_model
from kvkeeper.integrations.transformers.digest import ModelState
from kvkeeper.v1.errors import KvkeeperError

_COMPARED_ROWS = 4


def source_of(model: PreTrainedModel, revision: str) -> Source:
    """With the checkpoint's origin if the model still has its weights, and else with its digest."""
    values = model.config.to_dict()
    if file := _config_file(model.name_or_path or "", revision):
        # The files may have been half overwritten, or made unreadable, since they were loaded.
        with contextlib.suppress(KvkeeperError, OSError, SafetensorError):
            checkpoint = read_model(file)
            if MODELOPT_SECTION in checkpoint.values:  # transformers does not load it.
                values[MODELOPT_SECTION] = checkpoint.values[MODELOPT_SECTION]
            if _has_weights_of(file.parent, model):
                return Source(checkpoint.origin, values)
    return Source(ModelState(model).digest(), values)


def _config_file(name: str, revision: str) -> Path | None:
    """It never goes to the network."""
    if name and os.path.isfile(file := Path(name, "config.json")):
        return file
    try:
        cached = try_to_load_from_cache(name, "config.json", revision=revision or None)
    except errors.HFValidationError:
        return None
    return Path(cached) if isinstance(cached, str) else None


def _has_weights_of(folder: Path, model: PreTrainedModel) -> bool:
    """Compares the start of each weight that loading has left under its name and in its shape."""
    weights = {
        name: weight
        for name, weight in model.named_parameters()
        if weight.ndim and weight.is_floating_point() and not weight.is_meta
    }
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in weights.keys() & file.keys():
                stored, weight = file.get_slice(name), weights[name]
                if stored.get_shape() != list(weight.shape):
                    continue
                theirs, ours = stored[:_COMPARED_ROWS], weight[:_COMPARED_ROWS].cpu()
                # A checkpoint in 8 bits is scaled on loading.
                if theirs.element_size() > 1 and not torch.equal(theirs.to(ours.dtype), ours):
                    return False
    return True
