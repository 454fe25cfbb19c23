"""Prints this worker's arguments and environment as one line of JSON."""

import json
import os
import sys

sys.stdout.write(json.dumps({"argv": sys.argv, "python": sys.executable, **os.environ}) + "\n")
