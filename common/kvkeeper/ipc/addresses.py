"""Where a server listens unless told otherwise."""

import os
from pathlib import Path

DEFAULT_ADDRESS = "127.0.0.1:7411"

# In the socket folder.
GRPC_SOCKET = "grpc.sock"
LOCAL_SOCKET = "local.sock"


def default_socket_folder() -> Path:
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        return Path(runtime, "kvkeeper")
    return Path(f"/tmp/kvkeeper-{os.geteuid()}")
