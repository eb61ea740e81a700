"""GPT-2's weights: their shapes, where to get them, and two ways to lay them on a mesh."""

import shardmesh as sm

REPOSITORY = "openai-community/gpt2"
WIDTH, HEADS, LAYERS, VOCABULARY, POSITIONS = 768, 12, 12, 50257, 1024


def shapes() -> dict[str, tuple[int, ...]]:
    """The 148 parameters. As in the checkpoint, a matrix is (inputs, outputs)."""
    result: dict[str, tuple[int, ...]] = {
        "wte.weight": (VOCABULARY, WIDTH),
        "wpe.weight": (POSITIONS, WIDTH),
        "ln_f.weight": (WIDTH,),
        "ln_f.bias": (WIDTH,),
    }
    parts = {
        "ln_1": (WIDTH,),
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "ln_2": (WIDTH,),
        "mlp.c_fc": (WIDTH, 4 * WIDTH),
        "mlp.c_proj": (4 * WIDTH, WIDTH),
    }
    for layer in range(LAYERS):
        for part, shape in parts.items():
            result[f"h.{layer}.{part}.weight"] = shape
            result[f"h.{layer}.{part}.bias"] = shape[-1:]
    return result


def download() -> str:
    """The path of the real weights' safetensors file (548 MB), fetched once."""
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download(REPOSITORY, "model.safetensors"))


def fsdp(mesh: sm.Mesh) -> dict[str, sm.Layout]:
    """Every parameter's first dimension is cut over the whole mesh."""
    return {
        name: sm.Layout([mesh.dim_names, *[None] * (len(shape) - 1)], mesh)
        for name, shape in shapes().items()
    }


def tensor_parallel(mesh: sm.Mesh, axis: str = "tp") -> dict[str, sm.Layout]:
    """Megatron's scheme on one axis; the others replicate. Each device has whole heads."""
    heads = sm.Split(axis, block=WIDTH // HEADS)
    qkv = sm.Split(axis, block=WIDTH // HEADS, segments=[WIDTH] * 3)
    splits: dict[str, list[sm.Split | str | None]] = {
        "wte.weight": [axis, None],
        "attn.c_attn.weight": [None, qkv],
        "attn.c_attn.bias": [qkv],
        "attn.c_proj.weight": [heads, None],
        "mlp.c_fc.weight": [None, axis],
        "mlp.c_fc.bias": [axis],
        "mlp.c_proj.weight": [axis, None],
    }
    layouts = {}
    for name, shape in shapes().items():
        kind = name.split(".", 2)[2] if name.startswith("h.") else name
        layouts[name] = sm.Layout(splits.get(kind, [None] * len(shape)), mesh)
    return layouts
