"""A model of two pipeline stages."""

import paddle
from paddle import nn

import paddle_moe as pm
from support.models import randomise


class Stages(nn.Layer):
    """An embedding and experts, then experts and the tied head. `stage` None holds both."""

    def __init__(self, layout, stage=None, seed=0, tied=True, top_k=2, n_head=4):
        super().__init__()
        whole = nn.LayerDict({"embed": nn.Embedding(8, 4), "head": nn.Embedding(8, 4)})
        whole.update({name: pm.MoELayer(4, 8, 4, top_k) for name in ("early", "late")})
        randomise(whole, seed)
        if tied and stage is None:
            whole["head"].weight = whole["embed"].weight
        elif tied:
            whole["head"].weight.set_value(whole["embed"].weight)
            whole["embed"].weight.is_firstly_shared = True
            whole["head"].weight.is_firstly_shared = False
        whole["late"].checkpoint_settings = {"n_head": n_head}
        names = {None: list(whole), 0: ["embed", "early"], 1: ["late", "head"]}[stage]
        for name in names:
            layer = pm.shard_model(whole[name], layout) if name in ("early", "late") else None
            self.add_sublayer(name, layer or whole[name])

    def backward(self, batch, layout):
        hidden = self.early(self.embed(batch)) if hasattr(self, "embed") else None
        if layout.pp > 1:
            sent = paddle.zeros([*batch.shape, 4]) if hidden is None else hidden.detach()
            received = exchange(sent, layout)[0]
            received.stop_gradient = False
        if hasattr(self, "head"):
            logits = self.late(received if layout.pp > 1 else hidden) @ self.head.weight.T
            nn.functional.cross_entropy(logits, batch.unsqueeze(-1)).backward()
        if layout.pp > 1:
            gradient = exchange(sent if received.grad is None else received.grad, layout)[1]
            if hidden is not None:
                hidden.backward(gradient)


def exchange(own, layout):
    both = []
    paddle.distributed.all_gather(both, own, group=layout.pp_group)
    return both
