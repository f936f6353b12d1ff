"""A tiny model's own draft layer. transformers has none, so the reference is a model of one of its
layers, with the steps before it as vLLM has them."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.families import FULL, write_family
from tests.support.models import reference


def add_draft_layer(folder, name):
    """Returns the folder of the one-layer model."""
    settings = {"num_hidden_layers": 1, "layer_types": [FULL], "seed": 1}
    settings |= {"ple_layer_ids": []} if name == "qwen4" else {}
    single = write_family(folder.with_name(f"{folder.name}-draft"), name, **settings)
    config = json.loads((folder / "config.json").read_text())
    width, streams = config["hidden_size"], config.get("hc_count", 1)
    shapes = {"fc": (width, 2 * width)}
    if streams > 1:
        shapes = dict.fromkeys(("fc_embedding", "fc_hidden"), (width, width))
    shapes |= {"pre_fc_norm_embedding": (width,), "pre_fc_norm_hidden": (streams * width,)}
    own = {f"mtp.{part}.weight": torch.randn(shape) * 0.1 for part, shape in shapes.items()}
    for key, weight in load_file(single / "model.safetensors").items():
        if not key.endswith(("embed_tokens.weight", "lm_head.weight")):
            own[key.replace("model.", "mtp.", 1)] = weight
    save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    return single


def _norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * (1 + weight)


def _run(model, rows=None, **inputs):
    """What goes on to a draft layer, and what goes into the head."""
    seen, hooks = [], []
    if rows is not None:
        hooks.append(model.layers[0].register_forward_pre_hook(lambda _, old: (rows, *old[1:])))
    if mixer := getattr(model, "hyper_connection_mixer", None):
        hooks.append(mixer.register_forward_pre_hook(lambda _, given: seen.append(given[0])))
    last = model(**inputs, use_cache=False).last_hidden_state
    for hook in hooks:
        hook.remove()
    return (seen[0] if seen else last), last


class Reference:
    def __init__(self, folder, single):
        self.model, self._layer = reference(folder), reference(single).model
        self._weights = load_file(folder / "model.safetensors")

    def _input(self, hidden, following):
        def weight(part):
            return self._weights[f"mtp.{part}.weight"]

        embedded = self.model.model.embed_tokens(torch.tensor([following]))
        embedded = _norm(embedded, weight("pre_fc_norm_embedding"))
        hidden = _norm(hidden, weight("pre_fc_norm_hidden"))
        if hidden.shape == embedded.shape:
            return torch.cat([embedded, hidden], -1) @ weight("fc").T
        streams = hidden.unflatten(-1, (-1, embedded.shape[-1])) @ weight("fc_hidden").T
        return (streams + (embedded @ weight("fc_embedding").T).unsqueeze(-2)).flatten(-2)

    @torch.no_grad()
    def drafts(self, tokens, count):
        """Greedy guesses at what follows `tokens`, of which the last has just been sampled."""
        hidden, _ = _run(self.model.model, input_ids=torch.tensor([tokens[:-1]]))
        following = list(tokens[1:])
        for _ in range(count):
            rows = self._input(hidden, following)
            onward, last = _run(self._layer, rows, input_ids=torch.tensor([following]))
            following.append(int(self.model.lm_head(last[0, -1]).argmax()))
            hidden = torch.cat([hidden, onward[:, -1:]], 1)
        return following[-count:]
