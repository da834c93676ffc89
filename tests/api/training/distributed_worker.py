"""One of two processes that train together: `distributed_worker FOLDER RANK`."""

import os
import sys
from pathlib import Path

import numpy as np
import torch

import onnx_aa as aa
from tests.api.training.models import DIGITS, IMAGES

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
meeting = (folder / "meeting").as_uri()
torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
module = aa.to_torch(DIGITS, outputs=["logits"])
parallel = torch.nn.parallel.DistributedDataParallel(module)
for _ in range(2):  # The second step fails if a parameter had no gradient in the first.
    parallel.zero_grad()
    parallel(torch.from_numpy(IMAGES[rank::2]))[0].mean().backward()
np.save(folder / f"{rank}.npy", module.conv1.weight.grad.numpy())
torch.distributed.destroy_process_group()
# gloo's threads may still be letting go of Python objects. If the interpreter is shutting down by
# then, it ends such a thread as it asks for the GIL, and that aborts the process.
os._exit(0)
