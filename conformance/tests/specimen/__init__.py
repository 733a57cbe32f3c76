"""A backend that is right unless told otherwise: `emulate={"fault": NAME}` plants one fault, and
`emulate={"style": NAME}` makes it round or order differently, as other correct kernels do. With
`"formats": True` it also takes the weight formats of revision 2, and with `"caches": True` its 8-bit caches.
`"recurrent": True` gives it Mamba-2 and the later options of the delta net and the norm, and no other op.

Each fault is the line or two under `bug("NAME")`. faults.py lists them.
"""

import torch

from hal.vendor import Limit, Plugin, Target, all_options, one_of
from specimen import attention, attention_options, dense, indexer, latent, moe, planted, pooled, recurrent

FORMAT_TRAITS = ("quant", "group_size", "zero_point", "activations")


class SpecimenPlugin(Plugin):
    interface = 1
    priority = None

    def probe(self, device):
        # It calls itself a device so that it gets the default tier in full.
        return Target(device="cpu", chip=planted.settings.get("chip", "specimen"))

    def emulate(self, **options):
        planted.settings.update(options)
        torch.manual_seed(0)
        return self.probe(None)

    def kernels(self, target):
        if planted.settings.get("recurrent"):
            return [
                kernel.declare("sample", all_options(kernel.spec_type, revision=2), graph="any", proven=True)
                for kernel in (recurrent.DeltaNet, recurrent.Mamba2, recurrent.Norm)
            ]
        kernels = [moe.Router, moe.Experts, moe.MoE, dense.Linear, dense.Norm]
        offers = []
        for kernel in [*kernels, attention.Attention, attention.QKV, attention.DeltaNet]:
            limits, claims = all_options(kernel.spec_type), {"graph": "any", "proven": True}
            if planted.settings.get("formats") and kernel is not attention.QKV:
                later = all_options(kernel.spec_type, revision=2)
                limits |= {name: later[name] for name in later if name.removeprefix("shared_") in FORMAT_TRAITS}
            if planted.settings.get("caches") and kernel in (attention.Attention, attention.QKV):
                limits["cache_dtype"] = one_of(None, "fp8", "int8")
            if kernel is attention.QKV:
                limits |= {"projected": one_of(True), "output_gate": one_of(False)}
            if kernel is moe.MoE:
                limits["expert_parallel"] = one_of(False)
            if kernel is dense.Linear:
                claims["switches"] = [dense.SWITCH]
                limits["out_features"] = Limit(maximum=dense.WIDEST)
            if kernel is dense.Norm and planted.bug("impossible-limits"):
                limits["size"] = Limit(minimum=9, maximum=15, multiple_of=8)
            claims["finite_slots"] = planted.settings.get("finite_slots", "seen")
            claims["batch_invariant"] = kernel in (attention.Attention, dense.Norm)
            offers.append(kernel.declare("sample", limits, **claims))
        if planted.settings.get("indexer") or str(planted.settings.get("fault")).startswith("index-"):
            limits = all_options(indexer.Indexer.spec_type, revision=2)
            offers.append(indexer.Indexer.declare("sample", limits, graph="any", proven=True))
        if planted.settings.get("pooled") or str(planted.settings.get("fault")).startswith(("pool", "hyper-")):
            for kernel in pooled.KERNELS:
                limits = all_options(kernel.spec_type, revision=2)
                limits.pop("cache_dtype", None)
                offers.append(kernel.declare("sample", limits, graph="any", proven=True))
        if planted.settings.get("later") or str(planted.settings.get("fault")).startswith("later-"):
            plain = {"cache_dtype": one_of(None), "projected": one_of(True), "output_gate": one_of(False)}
            for kernel in (attention_options.Attention, attention_options.QKV, attention_options.Merge):
                limits = all_options(kernel.spec_type, revision=2)
                limits |= {name: plain[name] for name in limits.keys() & plain}
                offers.append(kernel.declare("later", limits, graph="any", proven=True))
        if planted.settings.get("latent") or str(planted.settings.get("fault")).startswith("latent-"):
            for kernel in (latent.LatentAttention, latent.LatentQKV):
                limits = all_options(kernel.spec_type, revision=2)
                limits |= {"projected": one_of(True)} if kernel is latent.LatentQKV else {}
                offers.append(kernel.declare("sample", limits, graph="any", proven=True))
        return [*offers, dense.SpareNorm.declare("spare", {"dtype": one_of("float32")}, proven=True)]
