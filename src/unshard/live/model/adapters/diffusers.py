"""diffusers models: their configs."""

import json

from diffusers.models.modeling_utils import ModelMixin
from torch import nn

from unshard.edits.configs import ADAPTER as ADAPTER_CONFIG
from unshard.edits.configs import CONFIG, Configs, Running
from unshard.live.model.adapters.base import Adapter
from unshard.live.model.adapters.modules import own_class, peft_config


class _Diffusers(Adapter):
    def configs(self, module: nn.Module) -> Configs | None:
        model = module.get_base_model() if hasattr(type(module), "get_base_model") else module  # type: ignore[operator]
        if not isinstance(model, ModelMixin) or not hasattr(model, "_internal_dict"):
            return None
        config = json.loads(model.to_json_string()) | {"_class_name": own_class(model).__name__}
        adapters = {ADAPTER_CONFIG: adapter_config} if (adapter_config := peft_config(module)) else {}
        return Configs(source={CONFIG: config, **adapters}, running=Running(own_class(model), config, None))


ADAPTER = _Diffusers()
