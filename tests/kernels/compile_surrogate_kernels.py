"""Compile the Triton kernels of `lif` and SEEN as the default models launch them, and print the launches as JSON.

Takes the architecture, such as 90. It needs no GPU.
"""

import json
import sys

import torch
from offline_compiler import compile_instead_of_launching

from emospike.snn.modules import gpu_verification
from emospike.snn.modules.conv_model import ConvModel
from emospike.snn.seen.model import SeenModel
from emospike.snn.surrogate import ConvLIFNetwork


def run_both_modes(module, bfloat16, *inputs):
    with torch.autocast("cpu", enabled=bfloat16):
        module.train()(*inputs).sum().backward()
    with torch.no_grad():
        module.eval()(*inputs)


launches = compile_instead_of_launching(int(sys.argv[1]))
gpu_verification.uses_triton = lambda x: True
gpu_verification.verify_kernel = lambda *_: True
faces = ConvModel((48, 48), (32,), 7, False, 0, (2,))
run_both_modes(ConvLIFNetwork(faces), True, torch.zeros(2, 2, 48, 48))
speech = ConvModel((4, 64), (32,), 7, False, 0, (1,), (2,), stream=True)
run_both_modes(ConvLIFNetwork(speech), True, torch.zeros(32, 2, 4, 64))
for step_count in (2, 64):  # small tiles, and then large ones
    run_both_modes(SeenModel(), False, torch.zeros(1, 2, 90, 90), torch.zeros(1, step_count, 90, 90))
print(json.dumps(launches))
