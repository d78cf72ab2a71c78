"""What a DeepSpeed engine keeps beside its optimizer's state: step counts, the loss scale and its scheduler."""

from typing import Any

_COUNTS = ("global_steps", "global_samples", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class EngineCounters:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        holders = (getattr(engine.optimizer, name, None) for name in ("loss_scaler", "loss_scale_config"))
        scaler = next(filter(None, holders), engine.optimizer)
        is_dynamic = getattr(engine.optimizer, "dynamic_loss_scale", getattr(scaler, "dynamic_loss_scale", False))
        self._scaler = scaler if is_dynamic else None  # a fixed scale is the running job's setting
        self.scheduler = engine.lr_scheduler

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self._engine, name) for name in _COUNTS}
        state["loss_scale"] = {name: getattr(self._scaler, name) for name in _LOSS_SCALE if hasattr(self._scaler, name)}
        return state | ({"lr_scheduler": self.scheduler.state_dict()} if self.scheduler else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the counts, the loss scale and the scheduler. DeepSpeed's own checkpoints use the same names."""
        engine = self._engine
        for name in state.keys() & set(_COUNTS):
            setattr(engine, name, state[name])
        engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
        for name, value in state.get("loss_scale", {}).items() if self._scaler else ():
            setattr(self._scaler, name, value)
        if self.scheduler and state.get("lr_scheduler"):
            self.scheduler.load_state_dict(state["lr_scheduler"])
