"""Copy or link this folder into ComfyUI's `custom_nodes`; see docs/pytorch.md."""

from planish.integrations.torch.comfyui import CompileModel

NODE_CLASS_MAPPINGS = {"PlanishCompileModel": CompileModel}
NODE_DISPLAY_NAME_MAPPINGS = {"PlanishCompileModel": "Compile Model (planish)"}
