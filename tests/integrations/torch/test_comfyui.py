"""The node inside a real ComfyUI: a UNet with IPAdapter_plus, a diffusion transformer, LoRAs.

Set PLANISH_COMFYUI to a checkout that has custom_nodes/ComfyUI_IPAdapter_plus.
"""

import importlib
import json
import os
from pathlib import Path

import pytest
import torch
from support.pytorch import compiled, counting_compiles, fresh_inference, planish_warnings

ROOT = Path(__file__).parents[3]
CHECKOUT = os.environ.get("PLANISH_COMFYUI", "")
WIDTH, CONTEXT = 32, 16
UNET_LAYER = "lora_unet_middle_block_1_transformer_blocks_0_attn1_to_v"

pytestmark = pytest.mark.skipif(not CHECKOUT, reason="PLANISH_COMFYUI is not set")


@pytest.fixture
def nodes(monkeypatch):
    """Every node class by its name, as ComfyUI's executor knows them."""
    for folder in (CHECKOUT, Path(CHECKOUT, "custom_nodes"), ROOT):
        monkeypatch.syspath_prepend(folder)
    importlib.import_module("comfy.cli_args").args.cpu = not torch.cuda.is_available()
    classes = {}
    for name in ("nodes", "ComfyUI_IPAdapter_plus", "comfyui_planish"):
        classes |= importlib.import_module(name).NODE_CLASS_MAPPINGS
    with fresh_inference(), torch.inference_mode():
        yield classes


def run(node, **inputs):
    return getattr(node(), node.FUNCTION)(**inputs)[0]


def small_model():
    import comfy.supported_models

    config = comfy.supported_models.SD15(
        {
            "image_size": 32,
            "in_channels": 4,
            "out_channels": 4,
            "model_channels": WIDTH,
            "channel_mult": [1],
            "num_res_blocks": [1],
            "use_spatial_transformer": True,
            "transformer_depth": [1],
            "transformer_depth_middle": 1,
            "transformer_depth_output": [0, 0],
            "context_dim": CONTEXT,
        }
    )
    return patcher_for(config)


def small_transformer():
    import comfy.supported_models

    sizes = {"hidden_size": 128, "num_heads": 2, "axes_dim": [16, 24, 24], "mlp_ratio": 2.0}
    channels = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 8, "context_in_dim": CONTEXT}
    blocks = {"depth": 1, "depth_single_blocks": 1, "patch_size": 2, "qkv_bias": True}
    positions = {"theta": 10_000, "txt_ids_dims": []}
    return patcher_for(
        comfy.supported_models.Flux(
            sizes | channels | blocks | positions | {"guidance_embed": True}
        )
    )


def patcher_for(config):
    import comfy.model_management
    import comfy.model_patcher

    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({})
    for parameter in model.diffusion_model.parameters():
        parameter.normal_(float(parameter.ndim == 1) / 2, 0.1)
    device = comfy.model_management.get_torch_device()
    return comfy.model_patcher.ModelPatcher(model, device, torch.device("cpu"))


def with_lora(model, seed, layer=UNET_LAYER, width=WIDTH):
    import comfy.sd

    torch.manual_seed(seed)
    lora = {
        f"{layer}.lora_down.weight": torch.randn(2, width),
        f"{layer}.lora_up.weight": torch.randn(width, 2),
    }
    return comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0)[0]


def ip_adapter():
    projection = {"proj.weight": torch.randn(4 * CONTEXT, 8), "proj.bias": torch.randn(4 * CONTEXT)}
    projection |= {"norm.weight": torch.ones(CONTEXT), "norm.bias": torch.zeros(CONTEXT)}
    layers = [f"{number}.to_{part}_ip.weight" for number in range(1, 32, 2) for part in "kv"]
    return {
        "image_proj": projection,
        "ip_adapter": {name: torch.randn(WIDTH, CONTEXT) / 4 for name in layers},
    }


def test_ip_adapter_and_lora(nodes, monkeypatch):
    base, adapter = small_model(), ip_adapter()
    positive, negative = ([[torch.randn(1, 5, CONTEXT), {}]] for _ in range(2))
    image, seen = torch.randn(1, 8), []

    def check(lora, weight):
        model = run(
            nodes["IPAdapterEmbeds"],
            model=with_lora(base, lora),
            ipadapter=adapter,
            pos_embed=image,
            neg_embed=image * 0,
            weight=weight,
            weight_type="linear",
            start_at=0.0,
            end_at=1.0,
        )
        actual, expected = (
            run(
                nodes["KSampler"],
                model=each,
                positive=positive,
                negative=negative,
                latent_image={"samples": torch.zeros(1, 4, 8, 8)},
                seed=0,
                steps=3,
                cfg=2.0,
                sampler_name="euler",
                scheduler="normal",
            )["samples"]
            for each in (run(nodes["PlanishCompileModel"], model=model), model)
        )
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-2)
        assert not any(torch.allclose(expected, old, rtol=1e-3, atol=1e-2) for old in seen)
        seen.append(expected)

    with planish_warnings() as said:
        with counting_compiles(monkeypatch) as compiles:
            check(lora=1, weight=1.0)
        assert compiles
        with counting_compiles(monkeypatch) as compiles:
            check(lora=2, weight=1.0)
        assert not compiles
        check(lora=2, weight=0.4)
    assert not said


@pytest.mark.parametrize(("quantize", "error"), [("none", 1e-4), ("int8", 0.03)])
def test_diffusion_transformer_and_lora(nodes, quantize, error, monkeypatch):
    base, images = small_transformer(), []
    prompt = [[torch.randn(1, 5, CONTEXT), {"pooled_output": torch.randn(1, 8)}]]
    settings = {"seed": 0, "steps": 2, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    settings |= {"positive": prompt, "negative": prompt}
    settings |= {"latent_image": {"samples": torch.zeros(1, 16, 8, 8)}}
    for seed in (1, 2):
        model = with_lora(base, seed, "lora_unet_double_blocks_0_img_attn_proj", 128)
        fast = run(nodes["PlanishCompileModel"], model=model, quantize=quantize)
        with planish_warnings() as said, counting_compiles(monkeypatch) as compiles:
            actual = run(nodes["KSampler"], model=fast, **settings)["samples"]
        images.append(run(nodes["KSampler"], model=model, **settings)["samples"])
        assert (actual - images[-1]).norm() < error * images[-1].norm()
        assert (bool(compiles), said) == (seed == 1, [])
    assert (images[0] - images[1]).norm() > 2 * error * images[0].norm()


def test_example_workflow(nodes):
    workflow = json.loads((ROOT / "comfyui_planish/example_workflows/lora.json").read_text())
    for step in workflow.values():
        wanted = nodes[step["class_type"]].INPUT_TYPES()["required"]
        assert step["inputs"].keys() == wanted.keys()
        for name, given in step["inputs"].items():
            if isinstance(given, list):
                source = nodes[workflow[given[0]]["class_type"]]
                assert source.RETURN_TYPES[given[1]] == wanted[name][0]


def test_operators_of_comfy_kitchen(nodes):
    kitchen = pytest.importorskip("comfy_kitchen")

    def function(x, turns, scale):
        x = x.transpose(1, 2)
        codes = kitchen.quantize_per_tensor_fp8(x, scale[0], torch.float8_e4m3fn)
        return (
            kitchen.rms_rope(x, x + 1, turns, scale),
            kitchen.apply_rope_split_half1(x, turns),
            kitchen.rms_adaln(x, scale, scale),
            kitchen.dequantize_per_tensor_fp8(codes, scale[0], torch.float32),
        )

    inputs = torch.randn(1, 5, 2, 8), torch.randn(1, 1, 5, 4, 2, 2), torch.rand(8)
    torch.testing.assert_close(compiled(function)(*inputs), function(*inputs))
