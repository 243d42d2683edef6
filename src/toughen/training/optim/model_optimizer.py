"""A model with everything that updates it: optimizers, the gradient scaler and the EMA."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from toughen.parallel import process_group
from toughen.parallel.data_parallel import ShardedModel, get_shard_size
from toughen.runtime.copying import copy_model
from toughen.runtime.network import ExecutionOptions, OptimizedModel
from toughen.runtime.optimization import optimize_model
from toughen.settings.recipe import OptimizerSettings
from toughen.storage.files import add_key_prefix, strip_key_prefix
from toughen.training.optim.ema import ModelEma
from toughen.training.optim.factory import build_optimizers
from toughen.training.optim.muon import Muon


class ModelOptimizer:
    """Takes ownership of `model`, and modifies it in place.

    Attributes:
        model: The model in training.
        network: `model` with its precision, compilation and sharding. Methods call this.
        ema: The exponential moving average of the weights, if the recipe has one.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: OptimizerSettings,
        options: ExecutionOptions,
        batch_size: int,
        device: torch.device,
    ) -> None:
        self._eval_model = copy_model(model).eval()
        self.model = optimize_model(model, options)
        network = OptimizedModel(model, options, get_shard_size(batch_size))
        self._sharded = ShardedModel(network) if process_group.get_world_size() > 1 else None
        self.network = (self._sharded or network).train()
        self.ema: ModelEma | None = None
        if settings.averaging:
            self.ema = ModelEma(model, settings.averaging, replace(options, compile=False))
        self.optimizers = build_optimizers(model, settings, options)
        self._reset_optimizer_state()
        # A CUDA graph reads these values from tensors at each replay.
        for optimizer in self.optimizers:
            for key in ("lr", "weight_decay") if isinstance(optimizer, Muon) else ("lr",):
                optimizer.param_groups[0][key] = torch.zeros((), device=device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=options.precision == "float16")
        self._max_gradient_norm = settings.clip

    def set_schedule(self, lr_scale: float, momentum_dip: float, muon_decay_scale: float) -> None:
        """Scale the peak learning rates and Muon's weight decay, and lower SGD's momentum."""
        for optimizer in self.optimizers:
            [group], defaults = optimizer.param_groups, optimizer.defaults
            group["lr"].fill_(lr_scale * defaults["lr"])
            if isinstance(optimizer, torch.optim.SGD):
                group["momentum"] = max(0.0, defaults["momentum"] - momentum_dip)
            elif isinstance(optimizer, Muon):
                group["weight_decay"].fill_(muon_decay_scale * defaults["weight_decay"])

    def minimize(self, loss: Tensor) -> None:
        """Backpropagate `loss` and step the optimizers."""
        loss = self.scaler.scale(loss)
        if self._sharded:
            self._sharded.prepare_backward(loss).backward()
            self._sharded.average_buffers()
        else:
            loss.backward()
        if self._max_gradient_norm:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self._max_gradient_norm)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()

    def get_eval_state_dict(self) -> dict[str, Tensor]:
        """Return the weights that are validated and saved: the EMA if there is one."""
        return (self.model if self.ema is None else self.ema.module).state_dict()

    def get_eval_model(self, weights: Mapping[str, Tensor] | None = None) -> nn.Module:
        """Return an unoptimized model in eval mode, which is valid until the next call.

        Args:
            weights: Its state dict. The default is `get_eval_state_dict()`.
        """
        self._eval_model.load_state_dict(self.get_eval_state_dict() if weights is None else weights)
        return self._eval_model

    def restart_from(self, weights: Mapping[str, Tensor]) -> None:
        """Set the model and its EMA to `weights`, and clear the optimizers' state."""
        self.model.load_state_dict(weights)
        if self.ema is not None:
            self.ema.module.load_state_dict(weights)
        self._reset_optimizer_state()

    def state_dict(self) -> dict[str, Tensor]:
        state = add_key_prefix("model", self.model.state_dict())
        if self.ema is not None:
            state |= add_key_prefix("average", self.ema.module.state_dict())
        for name, parameter in self.model.named_parameters():
            for optimizer in self.optimizers:
                state |= add_key_prefix(f"optimizer/{name}", optimizer.state.get(parameter, {}))
        for key, value in self.scaler.state_dict().items():
            state[f"scaler/{key}"] = torch.tensor(value, dtype=torch.float64)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(strip_key_prefix("model", state))
        if self.ema is not None:
            self.ema.module.load_state_dict(strip_key_prefix("average", state))
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        self._reset_optimizer_state()
        for optimizer in self.optimizers:
            for parameter in optimizer.param_groups[0]["params"]:
                # Fused kernels require state with the memory format of its parameter.
                for key, value in strip_key_prefix(f"optimizer/{names[parameter]}", state).items():
                    buffer = (
                        parameter.new_empty(()) if key == "step" else torch.empty_like(parameter)
                    )
                    optimizer.state[parameter][key] = buffer.copy_(value)
        if scaler_state := strip_key_prefix("scaler", state):
            types = {key: type(value) for key, value in self.scaler.state_dict().items()}
            self.scaler.load_state_dict(
                {key: types[key](scaler_state[key].item()) for key in types}
            )

    def _reset_optimizer_state(self) -> None:
        for optimizer in self.optimizers:
            optimizer.state.clear()
            # Fused SGD leaves its momentum uninitialized if `GradScaler` skips the first step.
            if isinstance(optimizer, torch.optim.SGD) and optimizer.defaults["momentum"]:
                for parameter in optimizer.param_groups[0]["params"]:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
