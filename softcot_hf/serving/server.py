"""The server: a socket, uvicorn in one thread, and the engines in another."""

import ipaddress
import signal
import socket
import warnings
from collections.abc import Mapping
from dataclasses import replace
from threading import Thread, current_thread, main_thread

from ..engine.memory import default_batch_size, free_gpu_bytes
from ..modeling_softcot import SoftCoTForCausalLM
from .options import ServingOptions

try:
    import uvicorn

    from .app import Routes
    from .models import served_models
    from .worker import Worker
except ImportError as error:
    raise ImportError(f"Serving needs an extra ({error}): pip install 'softcot_hf[serve]'") from error

_USUAL_BATCH_SIZE, _LARGEST_BATCH_SIZE = 32, 256  # a larger batch makes every client's tokens come more slowly
_USUAL_TOKENS = 1024  # in a chat and its reply


class Server:
    """An OpenAI-compatible server. It listens at `url` once it is made, and answers while `run` runs.

    Args:
        models: The models by id. They must share one loaded backbone, which is served too.
        options: The address, key and limits. Default: loopback, port 8000, and no key.
    """

    def __init__(self, models: Mapping[str, SoftCoTForCausalLM], options: ServingOptions | None = None) -> None:
        options = options or ServingOptions()
        options = replace(options, batch_size=options.batch_size or _batch_size(models, options))
        self.models = served_models(models, options)
        self._worker = Worker(model.engine for model in self.models.values())
        app = Routes(self.models, self._worker, options).app()
        self._http = uvicorn.Server(
            uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=options.shutdown_seconds)
        )
        self._socket = listen(options)
        address, port = self._socket.getsockname()[:2]
        warn_if_open(address, options.api_key)
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"

    def run(self) -> None:
        """Answer requests until `stop`, or in the main thread until SIGTERM or Ctrl+C. Those in flight then finish.

        The engines run in the calling thread. If that is the one that loaded the models, torch needs no second pool of
        threads, and if they crash, the process ends and can be restarted.
        """
        signals = (signal.SIGINT, signal.SIGTERM) if current_thread() is main_thread() else ()
        handlers = {number: signal.signal(number, self._http.handle_exit) for number in signals}
        thread = Thread(target=self._answer, name="softcot-http", daemon=True)
        thread.start()
        try:
            self._worker.run()
            thread.join()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if not self._http.should_exit:
            raise OSError("The HTTP server stopped by itself. The log above has the cause.")

    def stop(self) -> None:
        """Take no more connections, and let `run` return once the requests in flight are answered."""
        self._http.should_exit = True

    def _answer(self) -> None:
        try:
            with self._socket:
                self._http.run([self._socket])
        finally:
            self._worker.stop()


def _batch_size(models: Mapping[str, SoftCoTForCausalLM], options: ServingOptions) -> int:
    backbone = next((model.backbone for model in models.values()), None)
    if backbone is None or options.engine == "vllm" or free_gpu_bytes(backbone) is None:
        return _USUAL_BATCH_SIZE
    # With less memory, the engine makes its batch smaller by itself, and a request for 32 chains is still answered.
    return min(max(default_batch_size(backbone, _USUAL_TOKENS), _USUAL_BATCH_SIZE), _LARGEST_BATCH_SIZE)


def listen(options: ServingOptions) -> socket.socket:
    """Open the server's socket, or raise an OSError that names the address."""
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        raise OSError(f"Could not listen on {options.host}, port {options.port}: {error.strerror}.") from error
    # Connections inherit this. asyncio sets it only on its own sockets, and without it tokens wait to be sent.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def warn_if_open(address: str, api_key: str | None) -> None:
    if not api_key and not ipaddress.ip_address(address).is_loopback:
        warnings.warn(
            f"Anyone who can reach {address} can use this server. Set SOFTCOT_API_KEY or --api-key.", stacklevel=3
        )
