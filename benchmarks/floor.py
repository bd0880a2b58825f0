"""What Python's gRPC costs with nothing to do: a stream that echoes, in another process."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc

from benchmarks.timing import repeat


def round_trip(times=3000):
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as echo:
        with grpc.insecure_channel(f"127.0.0.1:{int(echo.stdout.readline())}") as channel:
            requests = SimpleQueue()
            responses = channel.stream_stream("/floor/Echo")(iter(requests.get, None))

            def once():
                requests.put(bytes(1024))
                next(responses)

            spread = repeat(once, times)
            requests.put(None)
        echo.stdin.close()
    return spread


if __name__ == "__main__":
    methods = {"Echo": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests)}
    handler = grpc.method_handlers_generic_handler("floor", methods)
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()
