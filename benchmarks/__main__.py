"""python -m benchmarks [step] [copies] [service] [index]"""

import sys

from benchmarks import floor, index, server_step, service, state_copies

PARTS = {
    "step": lambda: server_step.run(floor.round_trip()),
    "copies": state_copies.run,
    "service": service.run,
    "index": index.run,
}

if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"{', '.join(sorted(unknown))}: the parts are {', '.join(PARTS)}")
for name in sys.argv[1:] or PARTS:
    PARTS[name]()
