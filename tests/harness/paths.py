import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("DDPRUN_BUILD", ROOT / "build"))
IS_SANITIZED = BUILD.name in ("sanitize", "threads")
DDPRUN = BUILD / "bin" / "ddprun"
TRAIN = BUILD / "libexec" / "ddprun" / "train"
WORKERS = ROOT / "tests" / "workers"
SHOW = WORKERS / "show_environment.py"
COUNTER = WORKERS / "signal_counter.py"
BUILT_WORKERS = BUILD / "tests"
STAND_INS = BUILD / "tests" / "stand_ins"
UNPACKED = ROOT / "build" / "tools" / "usr"
NFT = UNPACKED / "sbin" / "nft"
OLDEST_PYTHON = ROOT / "build" / "python" / "oldest" / "bin" / "python"
PYTHON = Path(sys.executable)
TORCHRUN = [PYTHON, "-m", "torch.distributed.run"]
