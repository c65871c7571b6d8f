"""The module behind the stored `torch.export` programs. `python programs.py FILE` stores it with today's halfmax."""

import sys

import torch

import halfmax as hm


class EveryCall(torch.nn.Module):
    """New calls go at the end, since an older program holds only the first ones."""

    def forward(self, x, z, index):
        weight, soft = z[0].abs(), z.softmax(-1)
        return (
            hm.softmax(x, where=z > -1, temperature=0.7),
            hm.softmax(x.half(), alpha=2.0),
            hm.log_softmax(x, 0),
            hm.logsumexp(x, 1),
            hm.logsumexp(x, 1, b=z.abs()),
            *hm.logsumexp(x, 1, b=z, return_sign=True),
            hm.softmax_backward(soft, x),
            hm.log_softmax_backward(soft.log(), x),
            *hm.log_prob_and_entropy(x, index, temperature=0.7, softcap=3.0),
            *hm.cross_entropy_and_grad(x, index),
            *hm.cross_entropy_and_grad(x, soft, z_loss=0.1),
            hm.cross_entropy(x, index, weight=weight, label_smoothing=0.1, z_loss=0.01),
            hm.softmax(x, bias=z[0]),
            hm.kl_divergence(x, z),
            hm.js_divergence(x, z, weight=0.25),
            hm.attention(x, z, z, causal=True, scale=0.1),
            hm.linear(x, z),
            hm.linear_cross_entropy(x, z, index.clamp(max=2)),
            *hm.linear_log_prob_and_entropy(x, z, index.clamp(max=2)),
            hm.topk_softmax(x, 2)[0],
            x[:, 0] * hm.sample(z, top_p=0.9, uniform=z[:, 0].double().sigmoid()),
        )


def inputs():
    x, z = (3 * torch.arange(30.0).reshape(2, 3, 5).square().sin()).unbind()
    return x.clone(), z.clone(), torch.tensor([4, -100, 0])


if __name__ == "__main__":
    program = torch.export.export(EveryCall(), inputs())
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of the machine that made it.
    results = [each.tolist() for each in EveryCall()(*inputs())]
    torch.export.save(program, sys.argv[1], extra_files={"results": str(results)})
