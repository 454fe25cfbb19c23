"""Prints where this worker is as one line of JSON, within the 1024 bytes that Slurm keeps whole."""

import json
import os
import re

WANTED = r"(GROUP_|LOCAL_)?RANK|WORLD_SIZE|CUDA_.*|DDPRUN_GPU_.*|TORCHELASTIC_RUN_ID"
WANTED += r"|SLURMD_NODENAME|SLURM_(PROCID|NTASKS|STEP_ID)"
shown = {name: value for name, value in os.environ.items() if re.fullmatch(WANTED, name)}
os.write(1, f"{json.dumps(shown)}\n".encode())
