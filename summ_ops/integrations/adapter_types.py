"""Keeps peft's loaders from dropping an adapter's copy head, as they do for a base model that has none.

Such an adapter is saved under a `peft_type` of its own, as a patched model is under a model type of its own.
"""

import json
import warnings
from pathlib import Path
from typing import Any

from summ_ops.ops.interop.import_hooks import call_after_import

# Without this package, peft raises a KeyError that shows the type.
_TYPE_SUFFIX = " with a copy head: load it with summ_ops.integrations.from_pretrained"


def mark_copy_head(config_path: Path) -> None:
    """Changes the `peft_type` in a saved adapter_config.json."""
    fields = json.loads(config_path.read_text("utf-8"))
    fields["peft_type"] += _TYPE_SUFFIX
    config_path.write_text(json.dumps(fields, indent=2), "utf-8")


def _register_adapter_types() -> None:
    import peft

    class CopyHeadAdapterConfig(peft.PeftConfig):
        """`PeftModel` calls this class's `from_pretrained`. Loaders that create the base model call the constructor."""

        def __init__(self, **fields: Any) -> None:
            raise ValueError(
                "this adapter has a copy head, which this loader would drop; "
                "use summ_ops.integrations.from_pretrained, or peft.PeftModel.from_pretrained after add_copy_head"
            )

        @classmethod
        def from_peft_type(cls, **fields: Any) -> Any:
            # A config never sees the model. peft only warns if the model has no module for a saved weight.
            warnings.filterwarnings("error", r".*unexpected adapter keys: .*\.copy_head\.", UserWarning)
            peft_type = fields["peft_type"].removesuffix(_TYPE_SUFFIX)
            return peft.PeftConfig.from_peft_type(**fields | {"peft_type": peft_type})

    config_classes: dict[Any, Any] = peft.PEFT_TYPE_TO_CONFIG_MAPPING
    config_classes.update({peft_type.value + _TYPE_SUFFIX: CopyHeadAdapterConfig for peft_type in peft.PeftType})


call_after_import("peft", _register_adapter_types)
