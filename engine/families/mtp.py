"""Where checkpoints keep a multi-token-prediction head: one more layer, after the last."""

from dataclasses import replace

from lockstep.engine.families.llama import Llama
from lockstep.engine.families.spec import LayerSpec, MTPSpec
from lockstep.engine.families.stored import Stored, TensorLayout


def without_later_layers(layout: TensorLayout, layers: int, count: int) -> TensorLayout:
    """For the model itself, if its heads are numbered on from its layers."""
    later = "|".join(map(str, range(layers, layers + count)))
    return layout.then((rf"^model\.layers\.({later})\.", None))


def mtp_head(family: Llama, layers: tuple[LayerSpec, ...], layout: TensorLayout) -> MTPSpec:
    """`layout` must put the head's tensors under `head.`, and its layers in `head.layers.`."""
    parts = (r"^head\.layers\.\d+\.(enorm|hnorm|eh_proj|final_layernorm)\.", r"head.\1.")
    only_the_head = (parts, (r"^(?!head\.)", None), (r"^head\.", "model."))
    final_norm, layout = family.norm("model.final_layernorm"), layout.then(*only_the_head)
    return MTPSpec(
        **vars(replace(family.spec(), layers=layers, final_norm=final_norm, layout=layout)),
        embedding_norm=family.norm("model.enorm"),
        state_norm=family.norm("model.hnorm"),
        merge=Stored("model.eh_proj"),
    )


def head_after(layout: TensorLayout, layers: int) -> TensorLayout:
    """For the first head that is numbered on from the layers. Its token tables are copies."""
    return layout.then(
        (rf"^model\.layers\.{layers}\.", "head.layers.0."),
        (r"\.shared_head\.norm\.", ".final_layernorm."),
        (r"^head\..*\.(embed_tokens|shared_head)\.", None),
    )
